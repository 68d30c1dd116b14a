//! Further ways to reach published revisions: a collection's folder, and a Hub client's cache.
//!
//! A view holds only links. The daemon makes it again from its assignments, so a crash loses
//! nothing here.

mod collection;
mod hub;

use std::path::Path;

use modelcache_manifest::Result;

pub use self::{
    collection::{CollectionDir, CollectionId},
    hub::HubCache,
};
use crate::{
    Store,
    fs::{self, IoContext},
};

fn target_of(link: &Path) -> Option<String> {
    std::fs::read_link(link)
        .ok()?
        .into_os_string()
        .into_string()
        .ok()
}

/// Creates or moves a link in one step.
fn set_link(store: &Store, link: &Path, target: &str) -> Result<()> {
    let _activity = store.begin()?;
    let scratch = store.layout.scratch();
    std::os::unix::fs::symlink(target, &scratch).context("create", &scratch)?;
    fs::rename_durably(&scratch, link)
}
