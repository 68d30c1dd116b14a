use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const PUBLIC: [&str; 2] = [
    "modelcache/v1/node_cache.proto",
    "modelcache/v1/control_plane.proto",
];
const INTERNAL: &str = "modelcache/internal/v1/fleet.proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=modelcache");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let everything = protox::compile(PUBLIC.iter().chain([&INTERNAL]), ["."])?;
    fs::write(out.join("descriptors.bin"), everything.encode_to_vec())?;

    // Without the transport helpers, whose `connect` would clash with the method `Connect`.
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .extern_path(".modelcache.v1", "crate::v1")
        .compile_fds(protox::compile([INTERNAL], ["."])?)?;
    tonic_prost_build::configure()
        .message_attribute(
            ".",
            "#[derive(serde::Serialize)] #[serde(rename_all = \"camelCase\")]",
        )
        .compile_fds(protox::compile(PUBLIC, ["."])?)?;
    Ok(())
}
