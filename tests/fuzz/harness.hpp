// What the fuzz targets share. A moe4::Error is a right answer to any input; all else is a fault.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace moe4::fuzz {

/// Each target defines this.
void run(std::string_view input);

/// This process's own temporary folder.
const std::filesystem::path& folder();

/// Writes a file in that folder, or removes it if there is nothing to write.
void write(std::string_view name, std::string_view content);

/// Removes and returns the input up to its first zero byte.
std::string_view next_part(std::string_view& input);

/// Stands for tensors' data, so that mutations are spent on headers.
std::string filler();

/// Describes the checkpoint, and reads the corners of every view of its first layers.
void load(const std::filesystem::path& path);

}  // namespace moe4::fuzz
