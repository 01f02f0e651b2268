// Runs four tokens through a random layer on the CPU, and prints the first value.
#include <cstdio>
#include <moe4/error.hpp>
#include <moe4/layer.hpp>
#include <moe4/random.hpp>
#include <vector>

int main() {
  try {
    const moe4::LayerSpec spec{moe4::Format::mxfp4, 8, 2, 256, 128};
    const moe4::Layer layer(moe4::random_weights(spec), moe4::parse_device("cpu"));
    const std::vector<float> x(4 * spec.hidden, 1);
    std::vector<float> y(x.size());
    layer.forward(moe4::Matrix::dense(x.data(), moe4::DType::f32, 4, spec.hidden),
                  moe4::Matrix::dense(y.data(), moe4::DType::f32, 4, spec.hidden));
    std::printf("%.9g\n", y[0]);
  } catch (const moe4::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
