//! Generates the Rust code for the `.proto` files, and their descriptors for gRPC reflection.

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
    let descriptors = protox::compile(PUBLIC.iter().chain([&INTERNAL]), ["."])?;
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    // The internal API is generated without tonic's transport helpers, because their `connect`
    // would clash with the RPC `Connect`.
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .bytes(".modelcache.internal.v1.UploadRequest")
        .bytes(".modelcache.internal.v1.RestoreResponse")
        .codec_path("crate::codec::SmallBuffers")
        .extern_path(".modelcache.v1", "crate::v1")
        .compile_fds(protox::compile([INTERNAL], ["."])?)?;

    // The public messages derive `Serialize`, so that they can be given out as JSON.
    tonic_prost_build::configure()
        .message_attribute(
            ".",
            "#[derive(serde::Serialize)] #[serde(rename_all = \"camelCase\")]",
        )
        .compile_fds(protox::compile(PUBLIC, ["."])?)?;
    Ok(())
}
