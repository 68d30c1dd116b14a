//! A model's folder, as pods see it: its revisions, the links to them, and notices.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use modelcache_manifest::{
    CURRENT, Result, Revision,
    notice::{Notice, PROGRESS},
};

use super::{
    Shelf, Store,
    disk::{self, Doing},
    layout::{ASIDE, WITHDRAWN},
};

/// A revision that pods could have mounted.
#[derive(Clone, Debug)]
pub struct Published {
    pub shelf: Shelf,
    pub revision: String,
    pub folder: PathBuf,
    /// Its other names, which may include `current`.
    pub links: Vec<String>,
    /// When it was last current here, or else was published.
    pub last_current: SystemTime,
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

pub(super) fn shelves_in(root: &Path) -> Result<Vec<(Shelf, PathBuf)>> {
    let mut found = Vec::new();
    for namespace in disk::entries(root)?.into_iter().filter(|path| path.is_dir()) {
        let folders = disk::entries(&namespace)?.into_iter().filter(|path| path.is_dir());
        found.extend(folders.filter_map(|it| Some((Shelf::parse(&name_of(&namespace), &name_of(&it))?, it))));
    }
    Ok(found)
}

fn make_readable(path: &Path) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(0o644)).doing("write", path)
}

impl Store {
    /// The folder is never replaced afterwards: a waiting pod would keep the old one for ever.
    pub fn create_shelf(&self, shelf: &Shelf) -> Result<()> {
        disk::create_folders(&self.layout.shelf(shelf))
    }

    pub fn current(&self, shelf: &Shelf) -> Option<String> {
        self.linked(shelf, CURRENT)
    }

    fn linked(&self, shelf: &Shelf, name: &str) -> Option<String> {
        fs::read_link(self.layout.shelf(shelf).join(name)).ok()?.into_os_string().into_string().ok()
    }

    pub fn set_current(&self, shelf: &Shelf, revision: &str) -> Result<()> {
        self.set_link(shelf, CURRENT, revision)
    }

    /// Points `name` at a published revision. Only `current` ever moves: any other link is all that says what a pod has.
    pub fn set_link(&self, shelf: &Shelf, name: &str, revision: &str) -> Result<()> {
        if self.linked(shelf, name).is_some_and(|target| target == revision || name != CURRENT) {
            return Ok(());
        }
        let _activity = self.begin()?;
        let link = self.layout.scratch();
        std::os::unix::fs::symlink(revision, &link).doing("create", &link)?;
        self.date_linked(shelf, name)?;
        disk::rename_durably(&link, &self.layout.shelf(shelf).join(name))
    }

    pub fn clear_current(&self, shelf: &Shelf) -> Result<()> {
        let folder = self.layout.shelf(shelf);
        self.date_linked(shelf, CURRENT)?;
        disk::remove(&folder.join(CURRENT)).and_then(|()| disk::sync_folder(&folder))
    }

    /// The date of a revision's folder says until when a pod could have got it through a link.
    fn date_linked(&self, shelf: &Shelf, name: &str) -> Result<()> {
        let Some(revision) = self.linked(shelf, name) else { return Ok(()) };
        let folders = [self.layout.shelf(shelf).join(&revision), self.layout.aside(shelf, &revision)];
        folders
            .iter()
            .try_for_each(|it| disk::absent_is_none(disk::set_date(it, SystemTime::now())).map(drop).doing("date", it))
    }

    /// Lets waiting pods start on a published revision.
    pub fn post_notice(&self, shelf: &Shelf, revision: &Revision) -> Result<()> {
        let notice = Notice { source: revision.identity.source.clone(), commit: revision.commit.clone() };
        let path = self.layout.notice(shelf, &revision.pin.revision());
        if super::read_json(&path).as_ref() == Some(&notice) {
            return Ok(());
        }
        let _activity = self.begin()?;
        self.write_json(&path, &notice).and_then(|()| make_readable(&path))
    }

    /// Makes new pods wait. Running ones keep what they have.
    pub fn remove_notice(&self, shelf: &Shelf, revision: &str) -> Result<()> {
        let path = self.layout.notice(shelf, revision);
        if path.exists() { disk::remove(&path) } else { Ok(()) }
    }

    /// It is not synced, and an empty text removes it.
    pub fn post_progress(&self, shelf: &Shelf, text: &str) -> Result<()> {
        let path = self.layout.shelf(shelf).join(PROGRESS);
        if text.is_empty() {
            return disk::remove(&path);
        }
        let _activity = self.begin()?;
        let scratch = self.layout.scratch();
        fs::write(&scratch, text).doing("write", &path).and_then(|()| make_readable(&scratch))?;
        fs::rename(&scratch, &path).doing("write", &path)
    }

    /// Empties the folder if it was another tenant's. A namespace goes only after its pods, so none has it mounted.
    pub fn hand_over(&self, shelf: &Shelf, tenant: &str) -> Result<()> {
        let path = self.layout.tenant(shelf);
        let earlier: Option<String> = super::read_json(&path);
        if tenant.is_empty() || earlier.as_deref() == Some(tenant) {
            return Ok(());
        }
        if earlier.is_some() {
            self.published_on(shelf)?.iter().try_for_each(|published| self.unpublish(published))?;
        }
        let _activity = self.begin()?;
        disk::create_folders(&self.layout.records_of(shelf))?;
        self.write_json(&path, &tenant)
    }

    /// Reads no record, so it is quick.
    pub fn published(&self) -> Result<Vec<Published>> {
        let shelves = shelves_in(&self.layout.shelves())?;
        Ok(shelves.iter().map(|(shelf, _)| self.published_on(shelf)).collect::<Result<Vec<_>>>()?.concat())
    }

    fn published_on(&self, shelf: &Shelf) -> Result<Vec<Published>> {
        let entries = disk::entries(&self.layout.shelf(shelf))?;
        let (links, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(|path| path.is_symlink());
        let describe = |folder: &PathBuf| {
            let revision = name_of(folder).trim_start_matches(ASIDE).trim_start_matches(WITHDRAWN).to_owned();
            let leads_here = |name: &String| self.linked(shelf, name).as_ref() == Some(&revision);
            let links = links.iter().map(|link| name_of(link)).filter(leads_here).collect();
            let last_current = folder.metadata().and_then(|it| it.modified()).doing("read", folder)?;
            Ok(Published { shelf: shelf.clone(), revision, folder: folder.clone(), links, last_current })
        };
        others.iter().filter(|path| path.is_dir()).map(describe).collect()
    }

    /// Takes a revision out of sight by one rename. Its files and its record stay, so it can come back with no fetch.
    fn unpublish(&self, published: &Published) -> Result<()> {
        let _activity = self.begin()?;
        let _lock = self.lock("publish")?;
        disk::remove(&self.take_off_shelf(published)?)
    }

    /// Returns where the folder is now. The caller holds the lock for publishing.
    pub(super) fn take_off_shelf(&self, published: &Published) -> Result<PathBuf> {
        let shelf = self.layout.shelf(&published.shelf);
        let scratch = self.layout.scratch();
        self.remove_notice(&published.shelf, &published.revision)?;
        published.links.iter().try_for_each(|link| disk::remove(&shelf.join(link)))?;
        fs::rename(&published.folder, &scratch).doing("remove", &published.folder)?;
        // Else a power cut could bring the folder back with some of its files gone.
        disk::sync_folder(&shelf).map(|()| scratch)
    }
}
