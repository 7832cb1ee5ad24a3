// Catch2's seed also decides the order of the tests, so it is fixed unless --rng-seed gives one.
#include <catch2/catch_session.hpp>

int main(int argc, char** argv) {
  Catch::Session session;
  session.configData().rngSeed = 0;
  return session.run(argc, argv);
}
