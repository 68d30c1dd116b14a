//! Files on this machine, which an upload sends or a pull takes.
//!
//! | Module | Does |
//! | --- | --- |
//! | `file` | Reads a file, or a part of one, and notices if it changes |
//! | `folder` | Lists a folder to push |
//! | [`export`] | Writes and reads the OCI layout in which models are carried |
//! | `earlier_cache` | Finds a pin's files in a folder or a Hub cache |
//!
//! Every function that is not `async` blocks. Only `export::write` writes anything.

mod earlier_cache;
pub mod export;
mod file;
mod folder;

pub use self::{earlier_cache::EarlierCache, file::LocalFile, folder::Folder};
