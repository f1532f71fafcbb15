ddp_library(ddp_graph
  SOURCES differentiate.cc fuse.cc graph.cc memory_plan.cc model.cc
          onnx/importer.cc onnx/layers.cc onnx/shapes.cc onnx/tensors.cc
  PUBLIC ddp_common
  PRIVATE onnx_protos)
