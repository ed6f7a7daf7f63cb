//! Generates the stubs of the services that the suite calls.

use std::path::PathBuf;

fn main() -> Result<(), weir_build::Error> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let options = weir_build::configure()
        .bytes(".")
        .build_transport(false)
        .file_descriptor_set_path(out.join("descriptors.bin"));
    weir_build::with(options).compile(&["proto/suite.proto"], &["proto"])?;

    weir_build::SerdeService::new("suite.Shapes")
        .unary("mirror", "crate::Shape", "crate::Shape")
        .server_streaming("circles", "u32", "crate::Shape")
        .client_streaming("count", "crate::Shape", "usize")
        .streaming("mirror_each", "crate::Shape", "crate::Shape")
        .compile()
}
