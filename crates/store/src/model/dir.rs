//! A model's folder, as pods see it: its revisions, the links to them, and the files that tell a
//! waiting pod how far they are.

use std::{
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use modelcache_manifest::{
    Assignment, CURRENT, Result, Revision,
    notice::{Notice, PROGRESS},
};

use super::Record;
use crate::{
    ModelId, Store,
    fs::{self, IoContext},
    layout::{DAMAGED, WITHDRAWN},
};

/// A revision's folder that pods could have mounted. It may be hidden as damaged or withdrawn.
#[derive(Clone, Debug)]
pub struct Published {
    pub model: ModelId,
    pub revision: String,
    pub folder: PathBuf,
    /// The symbolic links that lead to it, which may include `current`.
    pub links: Vec<String>,
    /// When it was last current on this node, or else when it was published.
    pub last_current: SystemTime,
}

impl Published {
    pub fn is_current(&self) -> bool {
        self.links.iter().any(|link| link == CURRENT)
    }
}

pub(super) fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

fn make_readable(path: &Path) -> Result<()> {
    std::fs::set_permissions(path, Permissions::from_mode(0o644)).context("write", path)
}

#[derive(Clone, Copy)]
pub struct ModelDir<'a> {
    store: &'a Store,
    id: &'a ModelId,
}

impl<'a> ModelDir<'a> {
    pub(crate) fn new(store: &'a Store, id: &'a ModelId) -> Self {
        Self { store, id }
    }

    fn path(&self) -> PathBuf {
        self.store.layout.model(self.id)
    }

    /// Creates the folder. It is never replaced, since a waiting pod would keep the old one.
    pub fn create(&self) -> Result<()> {
        fs::create_folders(&self.path())
    }

    /// Returns `None` if the record is missing or damaged.
    pub fn record(&self, revision: &str) -> Result<Option<Record>> {
        fs::read_json(&self.store.layout.record(self.id, revision))
    }

    /// Dates the revision's record, which orders evictions. A failure only makes it look older.
    pub fn note_use(&self, revision: &str) {
        let _ = fs::set_date(
            &self.store.layout.record(self.id, revision),
            SystemTime::now(),
        );
    }

    /// The revision that new readers get.
    pub fn current(&self) -> Option<String> {
        self.target_of(CURRENT)
    }

    fn target_of(&self, link: &str) -> Option<String> {
        let target = std::fs::read_link(self.path().join(link)).ok()?;
        target.into_os_string().into_string().ok()
    }

    pub fn set_current(&self, revision: &str) -> Result<()> {
        self.set_link(CURRENT, revision)?;
        Ok(())
    }

    /// Points the link `name` at a published revision. Only `current` ever moves, since any other
    /// link is the only evidence of which revision a pod has mounted. Returns whether it changed.
    pub fn set_link(&self, name: &str, revision: &str) -> Result<bool> {
        if self
            .target_of(name)
            .is_some_and(|target| target == revision || name != CURRENT)
        {
            return Ok(false);
        }
        let _activity = self.store.begin()?;
        let link = self.store.layout.scratch();
        std::os::unix::fs::symlink(revision, &link).context("create", &link)?;
        self.date_target_of(name)?;
        fs::rename_durably(&link, &self.path().join(name))?;
        Ok(true)
    }

    pub fn clear_current(&self) -> Result<()> {
        self.date_target_of(CURRENT)?;
        fs::remove(&self.path().join(CURRENT))?;
        fs::sync_folder(&self.path())
    }

    /// Dates the folder that a link is about to leave. The date says until when a pod could have
    /// mounted the folder through that link.
    fn date_target_of(&self, link: &str) -> Result<()> {
        let Some(revision) = self.target_of(link) else {
            return Ok(());
        };
        let layout = &self.store.layout;
        for folder in [
            layout.revision(self.id, &revision),
            layout.damaged(self.id, &revision),
        ] {
            let dated = fs::set_date(&folder, SystemTime::now());
            fs::absent_is_none(dated).context("date", &folder)?;
        }
        Ok(())
    }

    /// Lets waiting pods start on a published revision.
    pub fn post_notice(&self, model: &Assignment, revision: &Revision) -> Result<()> {
        let notice = Notice::new(model, revision);
        let path = self.store.layout.notice(self.id, &revision.pin.revision());
        if fs::read_json(&path)?.as_ref() == Some(&notice) {
            return Ok(());
        }
        let _activity = self.store.begin()?;
        self.store.write_json(&path, &notice)?;
        make_readable(&path)
    }

    /// Makes new pods wait. Running ones keep what they have.
    pub(super) fn remove_notice(&self, revision: &str) -> Result<()> {
        let path = self.store.layout.notice(self.id, revision);
        if path.exists() {
            fs::remove(&path)?;
        }
        Ok(())
    }

    /// Writes the text that waiting pods print, without a sync. An empty text removes the file.
    pub fn post_progress(&self, text: &str) -> Result<()> {
        let path = self.path().join(PROGRESS);
        if text.is_empty() {
            return fs::remove(&path);
        }
        let _activity = self.store.begin()?;
        let scratch = self.store.layout.scratch();
        std::fs::write(&scratch, text).context("write", &path)?;
        make_readable(&scratch)?;
        std::fs::rename(&scratch, &path).context("write", &path)
    }

    /// Hides a damaged revision from new pods. Running ones keep their mounts, and see its repair.
    pub fn hide_damaged(&self, revision: &str) -> Result<()> {
        self.remove_notice(revision)?;
        let folder = self.store.layout.revision(self.id, revision);
        if !folder.is_dir() {
            return Ok(());
        }
        let _lock = self.store.lock("publish")?;
        fs::rename_durably(&folder, &self.store.layout.damaged(self.id, revision))
    }

    /// Records which namespace owns the folder, and empties it if an earlier namespace of the same
    /// name did. A namespace is deleted only after its pods, so no pod has those revisions mounted.
    pub fn set_tenant(&self, tenant: &str) -> Result<()> {
        let path = self.store.layout.tenant(self.id);
        let earlier: Option<String> = fs::read_json(&path)?;
        if tenant.is_empty() || earlier.as_deref() == Some(tenant) {
            return Ok(());
        }
        let _activity = self.store.begin()?;
        if earlier.is_some() {
            for published in self.published()? {
                let _lock = self.store.lock("publish")?;
                fs::remove(&self.move_out(&published)?)?;
            }
        }
        fs::create_folders(&self.store.layout.records_of(self.id))?;
        self.store.write_json(&path, &tenant)
    }

    /// Removes the folder and its records' folder, if the model has left nothing in them.
    pub fn remove_if_empty(&self) -> Result<()> {
        let records = self.store.layout.records_of(self.id);
        let _lock = self.store.lock("publish")?;
        let is_progress = |path: &PathBuf| path.ends_with(PROGRESS);
        if !fs::entries(&self.path())?.iter().all(is_progress) || !fs::entries(&records)?.is_empty()
        {
            return Ok(());
        }
        fs::remove(&self.store.layout.tenant(self.id))?;
        for folder in [records, self.path()] {
            fs::remove(&folder)?;
            // The namespace's folder goes with its last model.
            let _ = folder.parent().map(std::fs::remove_dir);
        }
        Ok(())
    }

    pub(super) fn published(&self) -> Result<Vec<Published>> {
        let entries = fs::entries(&self.path())?;
        let (links, others): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|path| path.is_symlink());
        let links: Vec<_> = links.iter().map(|link| name_of(link)).collect();

        let mut published = Vec::new();
        for folder in others.into_iter().filter(|path| path.is_dir()) {
            let name = name_of(&folder);
            let revision = name
                .trim_start_matches(DAMAGED)
                .trim_start_matches(WITHDRAWN);
            let leads_here = |link: &&String| self.target_of(link).as_deref() == Some(revision);
            let date = folder.metadata().and_then(|found| found.modified());
            published.push(Published {
                model: self.id.clone(),
                revision: revision.into(),
                links: links.iter().filter(leads_here).cloned().collect(),
                last_current: date.context("read", &folder)?,
                folder,
            });
        }
        Ok(published)
    }

    /// Moves a revision's folder among the scratch files, and returns its path there. Its blobs and
    /// its record stay. The caller holds the lock for publishing.
    pub(super) fn move_out(&self, published: &Published) -> Result<PathBuf> {
        self.remove_notice(&published.revision)?;
        for link in &published.links {
            fs::remove(&self.path().join(link))?;
        }
        let scratch = self.store.layout.scratch();
        std::fs::rename(&published.folder, &scratch).context("remove", &published.folder)?;
        // Without the sync, a power cut could bring the folder back with some of its files gone.
        fs::sync_folder(&self.path())?;
        Ok(scratch)
    }
}
