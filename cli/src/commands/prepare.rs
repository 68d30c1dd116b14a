//! What the prepare Job runs, as root.

use std::{
    fs::{File, Permissions},
    os::unix::fs::{PermissionsExt, fchown},
};

use modelcache_manifest::{Error, Reason, Result};

use crate::args::Prepare;

/// With any other mode on its root, the kubelet would walk the whole cache to apply `fsGroup`.
const MODE: u32 = 0o2775;

/// Changes the folder itself, and nothing in it.
pub fn run(Prepare { folder, uid, gid }: Prepare) -> Result<()> {
    let prepare = || {
        let folder = File::open(&folder)?;
        fchown(&folder, Some(uid), gid)?;
        folder.set_permissions(Permissions::from_mode(MODE))
    };
    prepare().map_err(|error| {
        let remedy = "choose a storage.local.path on a writable disk";
        Error::new(
            Reason::CacheUnusable,
            format!("cannot set the cache folder's owner and mode: {error}; {remedy}"),
        )
    })
}
