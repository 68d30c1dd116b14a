//! Empties a cache folder for good.

use super::{Store, disk, layout::FOLDERS};
use modelcache_manifest::Result;

impl Store {
    /// Removes only what a cache holds, and nothing from a folder that is no cache. The folder itself stays, since it
    /// may be a mount point.
    pub fn purge(&self) -> Result<()> {
        if !self.has_format()? {
            return Ok(());
        }
        let _lock = self.lock_for_daemon("a purge")?;
        self.close_runs_except(&[])?;
        // What could still be served goes first, and the format last, so that a purge that is cut short can be repeated.
        let first = [self.layout.desired(), self.layout.passport(), self.layout.records()];
        let folders = FOLDERS.map(|name| self.root().join(name));
        first.iter().chain(&folders).chain([&self.layout.format()]).try_for_each(|path| disk::remove(path))
    }
}
