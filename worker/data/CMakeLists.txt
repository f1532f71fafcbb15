ddp_library(ddp_data
  SOURCES array.cc csv.cc csv_rows.cc dataset.cc dataset_fitter.cc framing.cc idx.cc image.cc
          image_folder.cc loader.cc npy.cc source.cc spill.cc
  PUBLIC ddp_common
  PRIVATE ZLIB::ZLIB JPEG::JPEG PNG::PNG PkgConfig::minizip)
set_source_files_properties(dataset.cc framing.cc PROPERTIES COMPILE_OPTIONS -O3)
