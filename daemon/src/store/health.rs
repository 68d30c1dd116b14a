//! What `doctor` asks of a cache folder.

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt, path::PathBuf};

use modelcache_manifest::{Error, Reason, Result, human};
use modelcache_proto::v1::Check;

use super::{
    Store,
    disk::{self, Doing},
};

impl Store {
    pub fn diagnose(&self, is_in_cluster: bool) -> Vec<Check> {
        let writing = self.try_writing().map(|()| "it can write, sync, link and lock");
        let mut checks = vec![Check::new("disk", self.room()), Check::new("permissions", writing)];
        checks.push(Check::new("tenant", self.readable_by_all()));
        if is_in_cluster && self.capacity().is_ok_and(|it| it.is_on_root_disk) {
            let message =
                "the cache is on the kubelet's disk; if a disk of its own is meant, mount that and restart the daemon";
            checks.push(Check::warning("disk", message));
        }
        checks
    }

    fn room(&self) -> Result<String> {
        let capacity = self.capacity()?;
        let over = self.shortfall(&[])?;
        if over > 0 {
            let remedy = "free some space, raise the limit, or run gc";
            return Err(Error::new(
                Reason::NoSpace,
                format!("it is {} beyond its limit or keepFree; {remedy}", human(over)),
            ));
        }
        Ok(format!("{} is cached, with room for {}", human(capacity.cached_bytes), human(capacity.free_bytes)))
    }

    fn try_writing(&self) -> Result<()> {
        let _activity = self.begin()?;
        let [file, link] = [(); 2].map(|()| self.layout.scratch());
        disk::replace(&file, b"doctor", &self.layout.scratch())?;
        let linked = fs::hard_link(&file, &link).doing("link", &link);
        disk::remove(&file).and(disk::remove(&link)).and(linked)
    }

    /// A pod runs as any user, so it gets what the modes give to others.
    fn readable_by_all(&self) -> Result<String> {
        let records = self.records()?;
        for (shelf, record) in &records {
            let folder = self.folder(shelf, record);
            let inner: BTreeSet<_> = record.files().iter().flat_map(|file| file.path.folders()).collect();
            let folders = inner.iter().map(|it| folder.join(it)).chain([folder.clone(), self.layout.shelf(shelf)]);
            let files = record.files().iter().map(|file| (folder.join(&file.path), 0o4));
            let is_closed = |(path, bits): &(PathBuf, u32)| path.metadata().is_ok_and(|it| it.mode() & bits != *bits);
            if let Some((path, _)) = folders.map(|path| (path, 0o5)).chain(files).find(is_closed) {
                let message = format!("other users cannot read {}; run chmod o+rX on it", path.display());
                return Err(Error::new(Reason::CacheUnusable, message));
            }
        }
        Ok(format!("any user may read the files of all {} revisions", records.len()))
    }
}
