//! Gives a cache folder to the daemon's user. It never takes over files that are not a cache's.

use std::{
    fs::{File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown, lchown},
    path::Path,
};

use modelcache_manifest::{Error, Reason, Result, quoted, setting::CACHE_FOLDER};

use crate::{
    Store,
    fs::{self, IoContext},
    layout::{FOLDERS, StateFile},
};

/// The mode of the cache folder. With any other mode, a kubelet would walk the whole cache to apply
/// an `fsGroup`.
const MODE: u32 = 0o2775;
/// A new file system has this folder.
const LOST_AND_FOUND: &str = "lost+found";

#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    /// With `None`, the group stays as it is.
    pub gid: Option<u32>,
}

impl Store {
    /// Sets the owner and the mode of a folder that is empty or a cache. It needs root.
    pub fn give_to(&self, owner: Owner) -> Result<()> {
        let root = self.root();
        let folder = File::open(root).context("open", root)?;
        let found = folder.metadata().context("read", root)?;
        let is_owned = found.uid() == owner.uid && owner.gid.is_none_or(|gid| gid == found.gid());
        if is_owned && found.mode() & 0o7777 == MODE {
            return Ok(());
        }

        if !self.exists()? && !self.has_lost_its_format() {
            check_empty(root)?;
        }
        // The folder itself comes last, so that an interrupted change is repeated.
        let layout = &self.layout;
        let others = [
            layout.views(),
            layout.format(),
            layout.assignments_log(),
            layout.state(StateFile::Assignments),
            layout.state(StateFile::Credentials),
        ];
        for path in FOLDERS.map(|name| root.join(name)).iter().chain(&others) {
            give_tree(path, owner)?;
        }
        fchown(&folder, Some(owner.uid), owner.gid)
            .and_then(|()| folder.set_permissions(Permissions::from_mode(MODE)))
            .context("set the owner of", root)
    }
}

fn check_empty(root: &Path) -> Result<()> {
    let entries = fs::entries(root)?;
    let mut names = entries.iter().filter_map(|entry| entry.file_name());
    let Some(name) = names.find(|name| *name != LOST_AND_FOUND) else {
        return Ok(());
    };
    let message = format!(
        "{} is no cache, and holds {}, so it is left as it is; set {CACHE_FOLDER} to an empty or \
         new folder",
        root.display(),
        quoted(&name.to_string_lossy())
    );
    Err(Error::new(Reason::CacheUnusable, message))
}

/// It follows no link.
fn give_tree(root: &Path, owner: Owner) -> Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let Some(found) = fs::metadata(&path)? else {
            continue;
        };
        fs::absent_is_none(lchown(&path, Some(owner.uid), owner.gid))
            .context("set the owner of", &path)?;
        if found.is_dir() {
            pending.extend(fs::entries(&path)?);
        }
    }
    Ok(())
}
