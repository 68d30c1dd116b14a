//! A collection's folder. Each member is a link to a folder of hard links, so one rename changes
//! all of its files.

use std::{
    collections::{BTreeMap, HashSet},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use modelcache_manifest::{Collection, Name, Result};

use super::{set_link, target_of};
use crate::{
    ModelId, Store,
    fs::{self, IoContext},
    layout,
    model::RevisionDir,
};

/// It has the members' folders, each named `<member>.<revision>.<random>`.
const REVISIONS: &str = ".revisions";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CollectionId {
    pub namespace: Name,
    pub name: Collection,
}

pub struct CollectionDir<'a> {
    store: &'a Store,
    path: PathBuf,
}

impl Store {
    pub fn collection(&self, id: &CollectionId) -> CollectionDir<'_> {
        let path = self
            .layout
            .collections()
            .join(id.namespace.as_str())
            .join(id.name.as_str());
        CollectionDir { store: self, path }
    }

    /// Each collection that has a folder.
    pub fn collections(&self) -> Result<Vec<CollectionId>> {
        let root = self.layout.collections();
        let mut found = Vec::new();
        for namespace in layout::names_in::<Name>(&root)? {
            let collections = layout::names_in(&root.join(namespace.as_str()))?;
            found.extend(collections.into_iter().map(|name| CollectionId {
                namespace: namespace.clone(),
                name,
            }));
        }

        Ok(found)
    }

    /// The replaced members whose files collections still have, each with its revision's name.
    pub(crate) fn replaced_members(&self) -> Result<Vec<(ModelId, String)>> {
        let mut found = Vec::new();
        for id in self.collections()? {
            let folders = self.collection(&id).replaced()?;
            found.extend(folders.iter().filter_map(|folder| {
                let name = folder.file_name()?.to_str()?;
                let model = ModelId::parse(id.namespace.as_str(), name.split('.').next()?)?;
                Some((model, revision_in(name).to_owned()))
            }));
        }

        Ok(found)
    }
}

fn revision_in(target: &str) -> &str {
    target.rsplit('.').nth(1).unwrap_or_default()
}

impl CollectionDir<'_> {
    /// Creates the folder. It is never replaced, since a running pod would keep the old one.
    pub fn create(&self) -> Result<()> {
        fs::create_folders(&self.path.join(REVISIONS))
    }

    /// It is beside the folder, where pods do not see it.
    fn tenant_file(&self) -> PathBuf {
        let name = self.path.file_name().unwrap_or_default().display();
        self.path.with_file_name(format!(".{name}.tenant"))
    }

    /// Records which namespace owns the folder, and empties it if an earlier namespace of the same
    /// name did.
    pub fn set_tenant(&self, tenant: &str) -> Result<()> {
        let earlier: Option<String> = fs::read_json(&self.tenant_file())?;
        if tenant.is_empty() || earlier.as_deref() == Some(tenant) {
            return Ok(());
        }

        if earlier.is_some() {
            for member in self.targets()?.keys() {
                self.hide(member)?;
            }
            self.remove_replaced(Duration::ZERO)?;
        }
        let _activity = self.store.begin()?;
        self.store.write_json(&self.tenant_file(), &tenant)
    }

    fn targets(&self) -> Result<BTreeMap<Name, String>> {
        let with_target = |name: Name| {
            let target = target_of(&self.path.join(name.as_str()))?;
            Some((name, target))
        };
        Ok(layout::names_in(&self.path)?
            .into_iter()
            .filter_map(with_target)
            .collect())
    }

    /// Each member that is visible, with the name of its revision.
    pub fn members(&self) -> Result<BTreeMap<Name, String>> {
        let mut members = self.targets()?;
        for target in members.values_mut() {
            *target = revision_in(target).into();
        }

        Ok(members)
    }

    /// Makes the member this revision, unless it is that already and intact.
    pub fn show(&self, member: &Name, revision: &RevisionDir) -> Result<()> {
        let link = self.path.join(member.as_str());
        if target_of(&link).is_some_and(|target| revision_in(&target) == revision.name())
            && revision.is_linked_in(&link)?
        {
            return Ok(());
        }

        let activity = self.store.begin()?;
        let target = format!(
            "{REVISIONS}/{member}.{}.{:08x}",
            revision.name(),
            fastrand::u32(..)
        );
        revision.link_into(&self.path.join(&target), &activity)?;
        self.date_folder_of(member)?;
        set_link(self.store, &link, &target)
    }

    pub fn hide(&self, member: &Name) -> Result<()> {
        self.date_folder_of(member)?;
        fs::remove(&self.path.join(member.as_str()))?;
        fs::sync_folder(&self.path)
    }

    /// The date of a folder that no link leads to says since when that is so.
    fn date_folder_of(&self, member: &Name) -> Result<()> {
        let Some(target) = target_of(&self.path.join(member.as_str())) else {
            return Ok(());
        };

        let folder = self.path.join(target);
        fs::absent_is_none(fs::set_date(&folder, SystemTime::now())).context("date", &folder)?;
        Ok(())
    }

    /// The folders that no member's link leads to.
    fn replaced(&self) -> Result<Vec<PathBuf>> {
        let targets = self.targets()?.into_values();
        let shown: HashSet<_> = targets.map(|target| self.path.join(target)).collect();
        let mut folders = fs::entries(&self.path.join(REVISIONS))?;
        folders.retain(|folder| !shown.contains(folder));
        Ok(folders)
    }

    /// Removes the folders that were replaced or hidden at least this long ago.
    pub fn remove_replaced(&self, age: Duration) -> Result<()> {
        for folder in self.replaced()? {
            let date = folder
                .metadata()
                .and_then(|found| found.modified())
                .context("read", &folder)?;
            if date.elapsed().unwrap_or_default() >= age {
                self.remove_whole(&folder)?;
            }
        }

        Ok(())
    }

    /// A rename comes first, so that no reader finds a part of the folder.
    fn remove_whole(&self, folder: &std::path::Path) -> Result<()> {
        let _activity = self.store.begin()?;
        let scratch = self.store.layout.scratch();
        std::fs::rename(folder, &scratch).context("remove", folder)?;
        fs::remove(&scratch)
    }

    /// Call this only if no pod has the folder mounted.
    pub fn remove_if_empty(&self) {
        if std::fs::remove_dir(self.path.join(REVISIONS)).is_ok()
            && std::fs::remove_dir(&self.path).is_ok()
        {
            let _ = std::fs::remove_file(self.tenant_file());
            // The namespace's folder goes with its last collection.
            let _ = self.path.parent().map(std::fs::remove_dir);
        }
    }
}
