//! Turns a pod's folder of compiled kernels into one tar, and back. Every call blocks.
//!
//! The tar is in the pax format, since build tools compare dates to the nanosecond. It has folders,
//! files and symbolic links, and each folder's entries follow it directly.
//!
//! - [`Listing`] reads the folder. It gives any range of the tar, which is never stored in the pod.
//! - [`unpack`] treats the tar as untrusted, and writes only below its folder.
//!
//! The crate holds no state and starts no task. After a failure or a crash in [`unpack`], the
//! folder is incomplete, and the caller must [`clear`] it.
//!
//! This crate is internal to modelcache and has no stable API.

mod pack;
#[cfg(test)]
mod tests;
mod unpack;

use std::{fs, io, path::Path};

use modelcache_manifest::{Error, Reason, Result, quoted};

pub use self::{pack::Listing, unpack::unpack};

const MAX_ENTRIES: usize = 100_000;
const MAX_DEPTH: usize = 64;

/// Removes all that is in the folder. No link is followed.
pub fn clear(folder: &Path) -> Result<()> {
    let remove_all = || {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?;
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    };
    remove_all().map_err(|error| cannot_write(folder, &error))
}

fn shown(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

fn cannot_write(path: &Path, error: &io::Error) -> Error {
    let (reason, remedy) = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            (Reason::NoSpace, "give the pod's volume more room")
        }
        _ => (Reason::CacheUnusable, "check the node's disk"),
    };
    let message = format!("cannot write {}: {error}; {remedy}", shown(path));
    Error::new(reason, message)
}
