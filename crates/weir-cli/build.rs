//! Generates the echo service's stubs.

fn main() -> Result<(), weir_build::Error> {
    let options = weir_build::configure().bytes(".").build_transport(false);
    weir_build::with(options).compile(&["proto/echo.proto"], &["proto"])
}
