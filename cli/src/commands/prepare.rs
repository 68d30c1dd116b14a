//! Runs `prepare`, which sets a cache folder's owner and mode. The prepare Job runs it as root.

use std::{
    fs::{File, Permissions},
    io,
    os::unix::fs::{PermissionsExt, fchown},
};

use modelcache_manifest::{Error, Reason, Result};

use crate::args::PrepareArgs;

/// The mode of the cache folder. With any other mode, the kubelet would walk the whole cache to
/// apply `fsGroup`.
const MODE: u32 = 0o2775;

pub fn run(args: PrepareArgs) -> Result<()> {
    set_owner_and_mode(&args).map_err(|error| {
        let remedy = "choose a storage.local.path on a writable disk";
        Error::new(
            Reason::CacheUnusable,
            format!("cannot set the cache folder's owner and mode: {error}; {remedy}"),
        )
    })
}

/// Changes only the folder itself, and nothing in it.
fn set_owner_and_mode(args: &PrepareArgs) -> io::Result<()> {
    let folder = File::open(&args.folder)?;
    fchown(&folder, Some(args.uid), args.gid)?;
    folder.set_permissions(Permissions::from_mode(MODE))
}
