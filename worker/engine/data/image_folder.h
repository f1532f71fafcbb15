#pragma once

#include "worker/engine/data/image.h"
#include "worker/engine/data/source.h"

namespace ddp::engine {

// The paths of a data set's images, which stay in their files.
class ImageFolder {
 public:
  ImageFolder(Pages paths, Pages ends, Pages checks, std::string digest, std::string decoded)
      : paths_(std::move(paths)),
        ends_(std::move(ends)),
        checks_(std::move(checks)),
        digest_(std::move(digest)),
        decoded_(std::move(decoded)) {}

  int64_t size() const { return std::ssize(ends_.bytes()) / int64_t{sizeof(int64_t)}; }
  std::string Path(int64_t index) const;
  Image Read(int64_t index, ExtentChooser choose) const;
  // Of the files' content.
  const std::string& digest() const { return digest_; }
  // Of the pixels of some of the lossy files, if there are any.
  const std::string& decoded() const { return decoded_; }
  // The constructor's first three arguments.
  std::vector<Pages> tables() const { return {paths_, ends_, checks_}; }

 private:
  Pages paths_;
  Pages ends_;
  Pages checks_;  // The beginning of each file's digest.
  std::string digest_;
  std::string decoded_;
};

// Folders with a subfolder for each class, numbered as torchvision does. Without labels, any
// folders and files. Every image is decoded once, so that all workers leave out the same ones.
Source ReadImageFolder(const std::vector<std::string>& paths, const Request& request);

}  // namespace ddp::engine
