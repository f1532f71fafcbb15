ddp_library(ddp_data SOURCES dataset.cc idx.cc PUBLIC ddp_common PRIVATE ZLIB::ZLIB)
