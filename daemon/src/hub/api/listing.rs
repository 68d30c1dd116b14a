//! Answers the routes below `/api`: a repository's description, its branches and its listings.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};
use modelcache_origin::mirror::{Subject, Tree};
use modelcache_transport::file_server::{Body, Part, Response};
use serde_json::json;

use super::{Api, Failure, MAIN, Opened, json_response};
use crate::hub::Caller;

const ENTRIES_IN_A_PART: usize = 500;

impl Api {
    pub(super) async fn describe(
        &self,
        caller: &Caller,
        opened: &Opened,
        options: Vec<(String, String)>,
    ) -> Result<Response, Failure> {
        let json = match opened {
            Opened::Shared(shared) => shared.description()?.into(),
            Opened::Hub(hub) if options.is_empty() => hub.info.json.clone(),
            Opened::Hub(hub) => {
                let revision = hub.info.commit.clone();
                let subject = Subject::Info { revision, options };
                self.metadata.text(caller, hub, subject).await?
            }
        };
        Ok(shared_json_response(json))
    }

    /// `opened` is the branch `main`. It alone is listed if the Hub gives no list, as some mirrors
    /// do not, since llama.cpp needs no more.
    pub(super) async fn list_refs(
        &self,
        caller: &Caller,
        opened: &Opened,
        pull_requests: bool,
    ) -> Result<Response, Failure> {
        let commit = match opened {
            Opened::Shared(shared) => &shared.commit,
            Opened::Hub(hub) => {
                let subject = Subject::Refs { pull_requests };
                if let Ok(json) = self.metadata.text(caller, hub, subject).await {
                    return Ok(shared_json_response(json));
                }
                &hub.info.commit
            }
        };
        let main = json!({ "name": MAIN, "ref": "refs/heads/main", "targetCommit": commit });
        let refs = json!({ "branches": [main], "tags": [], "converts": [], "pullRequests": [] });
        Ok(json_response(refs.to_string()))
    }

    /// The listing has one page, since llama.cpp follows no link to another.
    pub(super) async fn list_folder(
        &self,
        caller: &Caller,
        opened: &Opened,
        folder: &str,
        recursive: bool,
    ) -> Result<Response, Failure> {
        let tree = match opened {
            Opened::Shared(shared) => Some(shared.tree()?),
            Opened::Hub(hub) => {
                let query = hub.repo.listing(&hub.info, folder, recursive);
                self.metadata.tree(caller, hub, &query).await?
            }
        };
        let listed = tree.and_then(|tree| Some((tree.list(folder, recursive)?, tree)));
        let (indexes, tree) = listed.ok_or_else(|| Failure::no_entry(None, "Entry not found"))?;
        Ok(Response {
            body: listing_body(tree, indexes),
            ..json_response(Bytes::new())
        })
    }

    /// A path that does not exist is left out.
    pub(super) async fn describe_paths(
        &self,
        caller: &Caller,
        opened: &Opened,
        paths: &[String],
    ) -> Result<Response, Failure> {
        let mut entries = Vec::new();
        match opened {
            Opened::Shared(shared) => {
                let tree = shared.tree()?;
                entries.extend(paths.iter().filter_map(|path| tree.find(path).cloned()));
            }
            Opened::Hub(hub) => {
                for path in paths {
                    entries.extend(self.metadata.entry(caller, hub, path).await?);
                }
            }
        }
        Ok(json_response(json!(entries).to_string()))
    }
}

fn shared_json_response(json: Arc<str>) -> Response {
    json_response(Bytes::from_owner(Arc::<[u8]>::from(json)))
}

/// The entries are encoded as they are sent, so that a large listing takes little memory.
fn listing_body(tree: Arc<Tree>, indexes: Vec<usize>) -> Body {
    let part_count = indexes.len().div_ceil(ENTRIES_IN_A_PART).max(1);
    let encode = move |part: usize| {
        let indexes = indexes
            .iter()
            .skip(part * ENTRIES_IN_A_PART)
            .take(ENTRIES_IN_A_PART);
        let entries = Vec::from_iter(indexes.map(|index| &tree.entries()[*index]));
        let mut json = serde_json::to_vec(&entries).expect("entries are plain data");
        // The parts' lists are joined into one.
        if part > 0 {
            json[0] = b',';
        }
        if part + 1 < part_count {
            json.pop();
        }
        json
    };
    Body::Stream {
        length: (0..part_count).map(|part| encode(part).len() as u64).sum(),
        parts: stream::iter(0..part_count)
            .map(move |part| Ok(Part::Bytes(encode(part).into())))
            .boxed(),
    }
}
