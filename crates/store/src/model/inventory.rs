//! Lists what a cache folder holds.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    hash::Hash,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use modelcache_manifest::{Digest, FetchKey, Result, Revision};

use super::{Published, Record, dir::name_of};
use crate::{ModelId, Store, endpoint::EndpointFile, fs, space::Footprint};

/// All that takes space in a cache folder. Evictions are planned from it.
#[derive(Default)]
pub struct Inventory {
    pub revisions: Vec<StoredRevision>,
    pub blobs: HashMap<Digest, FileInfo>,
    pub partials: HashMap<FetchKey, FileInfo>,
    /// The Hub endpoint's files. Their bytes are among those above.
    pub endpoint_files: Vec<EndpointFile>,
}

/// A revision that has a record, a folder, or both.
#[derive(Clone, Debug)]
pub struct StoredRevision {
    pub model: ModelId,
    pub name: String,
    /// What its record says, if it has one.
    pub revision: Option<Revision>,
    pub published: Option<Published>,
    /// Its blobs, archives included, sorted and each once.
    pub blobs: Vec<Digest>,
    /// What it takes apart from its blobs.
    pub footprint: Footprint,
    pub last_used: SystemTime,
    /// Some process holds a `flock` on its folder, or a collection has it as a replaced member.
    pub is_held: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct FileInfo {
    pub bytes: u64,
    pub changed_at: SystemTime,
}

impl Inventory {
    /// What all blobs and revisions take.
    pub fn footprint(&self) -> Footprint {
        let blobs = self
            .blobs
            .values()
            .map(|blob| Footprint::of_file(blob.bytes));
        let revisions = self.revisions.iter().map(|stored| stored.footprint);
        blobs.chain(revisions).sum()
    }

    /// The size of these blobs, as far as they are stored.
    pub fn bytes_of<'a>(&self, blobs: impl IntoIterator<Item = &'a Digest>) -> u64 {
        let stored = blobs.into_iter().filter_map(|blob| self.blobs.get(blob));
        stored.map(|blob| blob.bytes).sum()
    }
}

/// All models of one store.
#[derive(Clone, Copy)]
pub struct Models<'a> {
    store: &'a Store,
}

impl<'a> Models<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store }
    }

    /// Every revision's folder. It reads no record, so it is quick.
    pub fn published(&self) -> Result<Vec<Published>> {
        let mut published = Vec::new();
        for (model, _) in model_folders_in(&self.store.layout.models())? {
            published.extend(self.store.model(&model).published()?);
        }
        Ok(published)
    }

    /// The record of every visible revision, sorted by model and revision.
    pub fn records(&self) -> Result<Vec<(ModelId, Record)>> {
        let mut records = self.all_records()?;
        records.retain(|(model, record)| self.store.revision(model, record).path().is_dir());
        Ok(records)
    }

    /// Every model that has a folder, even an empty one.
    pub fn ids(&self) -> Result<Vec<ModelId>> {
        let folders = model_folders_in(&self.store.layout.models())?;
        Ok(folders.into_iter().map(|(model, _)| model).collect())
    }

    pub(crate) fn record_paths(&self) -> Result<Vec<(ModelId, PathBuf)>> {
        let mut paths = Vec::new();
        for (model, folder) in model_folders_in(&self.store.layout.records())? {
            for path in fs::entries(&folder)? {
                if path
                    .extension()
                    .is_some_and(|extension| extension == "json")
                {
                    paths.push((model.clone(), path));
                }
            }
        }
        Ok(paths)
    }

    fn all_records(&self) -> Result<Vec<(ModelId, Record)>> {
        let mut records = Vec::new();
        for (model, path) in self.record_paths()? {
            records.extend(fs::read_json::<Record>(&path)?.map(|record| (model, record)));
        }
        records.sort_by_cached_key(|(model, record)| (model.clone(), record.name()));
        Ok(records)
    }

    pub fn inventory(&self) -> Result<Inventory> {
        let mut revisions = BTreeMap::new();
        let blank = |(model, name): &(ModelId, String)| self.blank_entry(model, name);
        for (model, record) in self.all_records()? {
            let stored = revisions
                .entry((model, record.name()))
                .or_insert_with_key(blank);
            let files = record.seal.files.iter().chain(record.files());
            stored.blobs = files.map(|file| file.sha256).collect();
            stored.blobs.sort();
            stored.blobs.dedup();
            stored.footprint = record.footprint();
            stored.revision = Some(record.revision);
        }
        for published in self.published()? {
            let id = (published.model.clone(), published.revision.clone());
            let stored = revisions.entry(id).or_insert_with_key(blank);
            stored.is_held =
                File::open(&published.folder).is_ok_and(|folder| folder.try_lock().is_err());
            stored.published = Some(published);
        }
        for id in self.store.replaced_members()? {
            revisions
                .entry(id)
                .and_modify(|stored| stored.is_held = true);
        }
        Ok(Inventory {
            revisions: revisions.into_values().collect(),
            blobs: files_in(&self.store.layout.blobs())?,
            partials: files_in(&self.store.layout.partials())?,
            endpoint_files: self.store.endpoint().files()?,
        })
    }

    fn blank_entry(&self, model: &ModelId, name: &str) -> StoredRevision {
        let record = self.store.layout.record(model, name).metadata();
        StoredRevision {
            model: model.clone(),
            name: name.into(),
            revision: None,
            published: None,
            blobs: Vec::new(),
            footprint: Footprint::default(),
            last_used: record
                .and_then(|found| found.modified())
                .unwrap_or(UNIX_EPOCH),
            is_held: false,
        }
    }
}

/// The folders `<namespace>/<name>` below `root`.
fn model_folders_in(root: &Path) -> Result<Vec<(ModelId, PathBuf)>> {
    let mut found = Vec::new();
    for namespace in fs::entries(root)?.into_iter().filter(|path| path.is_dir()) {
        for folder in fs::entries(&namespace)?
            .into_iter()
            .filter(|path| path.is_dir())
        {
            if let Some(model) = ModelId::parse(&name_of(&namespace), &name_of(&folder)) {
                found.push((model, folder));
            }
        }
    }
    Ok(found)
}

fn files_in<Name: FromStr + Eq + Hash>(folder: &Path) -> Result<HashMap<Name, FileInfo>> {
    let describe = |path: &PathBuf| {
        let name = path.file_name()?.to_str()?.parse().ok()?;
        let found = path.metadata().ok()?;
        let since_1970 = Duration::new(found.ctime().unsigned_abs(), found.ctime_nsec() as u32);
        Some((
            name,
            FileInfo {
                bytes: found.len(),
                changed_at: UNIX_EPOCH + since_1970,
            },
        ))
    };
    Ok(fs::entries(folder)?.iter().filter_map(describe).collect())
}
