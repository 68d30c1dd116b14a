//! Finds the nodes that have a file as part of a model.

use std::{
    collections::HashSet,
    num::NonZeroUsize,
    sync::{Arc, Mutex},
};

use lru::LruCache;
use modelcache_manifest::{FetchKey, NodeName, PinId, Revision, Source};
use modelcache_origin::mirror::RepoKind;

use super::WantedFile;
use crate::engine::{Engine, entry::ModelEntry};

const REMEMBERED_PINS: NonZeroUsize = NonZeroUsize::new(16).unwrap();
const MAX_HOLDERS: usize = 64;

/// The fetch keys of the pins that were last looked at.
pub struct DeclaredFiles(Mutex<LruCache<PinId, Arc<HashSet<FetchKey>>>>);

impl Default for DeclaredFiles {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(REMEMBERED_PINS)))
    }
}

impl DeclaredFiles {
    pub async fn holders(&self, engine: &Engine, file: &WantedFile) -> Vec<NodeName> {
        let mut holders = Vec::new();
        if file.repo.kind != RepoKind::Model {
            return holders;
        }
        for entry in engine.models.entries() {
            let snapshot = entry.snapshot();
            for revision in snapshot.assignment.all_revisions() {
                if may_have(revision, file)
                    && self.has(engine, &entry, revision.pin, file.key).await
                {
                    let members = engine
                        .nodes
                        .members(&snapshot.model.key, &snapshot.placement);
                    let ready = members
                        .into_iter()
                        .filter(|member| member.has(revision.pin));
                    holders.extend(ready.map(|member| member.name));
                }
            }
        }
        fastrand::shuffle(&mut holders);
        holders.truncate(MAX_HOLDERS);
        holders
    }

    async fn has(&self, engine: &Engine, entry: &ModelEntry, pin: PinId, key: FetchKey) -> bool {
        if let Some(keys) = self.0.lock().unwrap().get(&pin) {
            return keys.contains(&key);
        }
        let Ok(read) = engine.manifests.read_pin(entry, pin).await else {
            return false;
        };
        let keys: HashSet<_> = read
            .files()
            .iter()
            .map(|file| read.fetch_key(file))
            .collect();
        let has_key = keys.contains(&key);
        self.0.lock().unwrap().put(pin, Arc::new(keys));
        has_key
    }
}

/// The commit also finds a repository that has another name too.
fn may_have(revision: &Revision, file: &WantedFile) -> bool {
    let is_same_repo = || match revision.identity.source.parse() {
        Ok(Source::Hub(source)) => source
            .repo
            .eq_ignore_ascii_case(&file.repo.name.to_string()),
        _ => false,
    };
    !revision.is_uploaded && (revision.commit.as_ref() == Some(&file.commit) || is_same_repo())
}
