//! The Hub's API and downloads, and the CDN that it redirects to.

use std::collections::{BTreeSet, HashMap};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use sha1::{Digest, Sha1};

use crate::{
    Access, Content, Shared, State,
    server::{Answer, Body, Request},
    web,
};

#[derive(Default)]
pub struct Repo {
    branches: HashMap<String, String>,
    commits: HashMap<String, Tree>,
    pub access: Option<Access>,
}

struct Tree {
    /// In the order of the listing. A folder has no content.
    entries: Vec<(String, Option<Content>)>,
    by_path: HashMap<String, Content>,
    /// As JSON. For 100,000 files, a busy machine would take longer to write it than a client waits.
    siblings: String,
}

impl Repo {
    pub fn push(&mut self, branch: &str, files: &[(&str, &Content)]) -> String {
        let mut hasher = Sha1::new_with_prefix(self.commits.len().to_string());
        files
            .iter()
            .for_each(|(path, content)| hasher.update(format!("{path} {}", content.sha256())));
        let commit = hex::encode(hasher.finalize());
        let folders: BTreeSet<_> = files
            .iter()
            .filter_map(|(path, _)| Some(path.rsplit_once('/')?.0))
            .collect();
        let owned = files
            .iter()
            .map(|(path, content)| (path.to_string(), (*content).clone()));
        let entries = folders
            .into_iter()
            .map(|it| (it.into(), None))
            .chain(owned.clone().map(|(path, it)| (path, Some(it))));
        let siblings: Value = files
            .iter()
            .map(|(path, _)| json!({ "rfilename": path }))
            .collect();
        let tree = Tree {
            entries: entries.collect(),
            by_path: owned.collect(),
            siblings: siblings.to_string(),
        };
        self.commits.insert(commit.clone(), tree);
        self.branches.insert(branch.into(), commit.clone());
        commit
    }
}

pub fn escape(path: &str) -> String {
    const KEPT: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC
        .remove(b'/')
        .remove(b'.')
        .remove(b'-')
        .remove(b'_');
    utf8_percent_encode(path, KEPT).to_string()
}

fn as_json(text: String) -> Answer {
    Answer {
        body: Body::Text(text),
        ..Answer::status(200).with("Content-Type", "application/json")
    }
}

fn message_for(code: &str) -> &'static str {
    match code {
        "RepoNotFound" => "Repository not found",
        "RevisionNotFound" => "Invalid rev id",
        "GatedRepo" => "Access to this model is restricted and you are not in the authorized list.",
        _ => "Entry not found",
    }
}

pub fn answer(state: &State, shared: &Shared, request: &Request) -> Answer {
    let refuse = |status, code| match state.manner.gives_no_error_codes {
        true => Answer::status(404),
        false => Answer::status(status)
            .with("X-Error-Code", code)
            .with("X-Error-Message", message_for(code)),
    };
    let segments: Vec<_> = request.segments.iter().map(String::as_str).collect();
    let prefix: Vec<_> = state.manner.prefix.split('/').skip(1).collect();
    let (owner, model, view, revision, path) =
        match segments.strip_prefix(&prefix[..]).unwrap_or_default() {
            ["api", "models", owner, model] => (owner, model, "revision", "main", String::new()),
            ["api", "models", owner, model, view, revision] => {
                (owner, model, *view, *revision, String::new())
            }
            [owner, model, "resolve", revision, path @ ..] => {
                (owner, model, "resolve", *revision, path.join("/"))
            }
            _ => return Answer::status(404),
        };
    let name = format!("{owner}/{model}");
    let Some(repo) = state.repos.get(&name) else {
        return refuse(404, "RepoNotFound");
    };
    let lacks = |token| request.headers.get("authorization") != Some(&format!("Bearer {token}"));
    let masks = match &repo.access {
        Some(Access::Private { token }) if lacks(token) => return Answer::status(401),
        Some(Access::Gated { token, .. }) if lacks(token) && view == "resolve" => {
            return refuse(403, "GatedRepo");
        }
        Some(Access::Gated { token, masks }) => *masks && lacks(token),
        _ => false,
    };
    let commit = repo.branches.get(revision).map_or(revision, String::as_str);
    let Some(tree) = repo.commits.get(commit) else {
        return refuse(404, "RevisionNotFound");
    };

    match (view, tree.by_path.get(&path)) {
        ("revision", _) => as_json(format!(
            r#"{{"id": {}, "sha": "{commit}", "siblings": {}}}"#,
            json!(name),
            tree.siblings
        )),
        ("tree", _) => {
            let start = request
                .query
                .get("cursor")
                .and_then(|cursor| cursor.parse().ok())
                .unwrap_or(0);
            let end = tree
                .entries
                .len()
                .min(start + state.manner.page_size.unwrap_or(1000));
            let entries: Value = tree.entries[start..end]
                .iter()
                .map(|(path, it)| entry(path, it.as_ref(), masks))
                .collect();
            let page = as_json(entries.to_string());
            let next = match &state.manner.upstream {
                Some(upstream) => format!(
                    "{upstream}/api/models/{name}/tree/{commit}?recursive=true&cursor={end}"
                ),
                None => format!(
                    "{}/{}?recursive=true&cursor={end}",
                    shared.url(shared.hub),
                    segments.join("/")
                ),
            };
            if end < tree.entries.len() {
                page.with("Link", format!("<{next}>; rel=\"next\""))
            } else {
                page
            }
        }
        ("resolve", Some(content)) if content.is_lfs() => {
            let cdn = shared.url(shared.cdn);
            let generation = state.link_generation;
            let mut link = format!(
                "{cdn}/{name}/{commit}/{}?signature=SECRET{generation}",
                escape(&path)
            );
            if let Some(range) = request.headers.get("range") {
                link += &format!("&range={}", escape(range));
            }
            if state.manner.signs_method {
                link += &format!("&method={}", request.method);
            }
            Answer::status(302)
                .with("Location", link)
                .with("X-Repo-Commit", commit)
                .with("X-Linked-ETag", format!("\"{}\"", content.sha256()))
                .with("X-Linked-Size", content.size())
        }
        ("resolve", Some(content)) => web::file(&state.manner, request, &path, content)
            .with("X-Repo-Commit", commit)
            .with("ETag", format!("\"{}\"", content.git_blob())),
        _ => refuse(404, "EntryNotFound"),
    }
}

fn entry(path: &str, content: Option<&Content>, masks: bool) -> Value {
    let Some(content) = content else {
        return json!({ "type": "directory", "oid": "0".repeat(40), "size": 0, "path": path });
    };
    let mut entry =
        json!({ "type": "file", "oid": content.git_blob(), "size": content.size(), "path": path });
    if content.is_lfs() {
        let oid = if masks {
            "*".repeat(64)
        } else {
            content.sha256().into()
        };
        entry["lfs"] = json!({ "oid": oid, "size": content.size(), "pointerSize": 134 });
    }
    entry
}

pub fn cdn(state: &State, request: &Request) -> Answer {
    let [owner, model, commit, path @ ..] = &request.segments[..] else {
        return Answer::status(404);
    };
    let path = path.join("/");
    let content = state
        .repos
        .get(&format!("{owner}/{model}"))
        .and_then(|repo| repo.commits.get(commit)?.by_path.get(&path));
    let is_current =
        request.query.get("signature") == Some(&format!("SECRET{}", state.link_generation));
    let allows = |name, used: Option<&String>| {
        request
            .query
            .get(name)
            .is_none_or(|signed| Some(signed) == used)
    };
    match content {
        _ if !is_current => Answer::status(state.manner.status_of_expiry.unwrap_or(403))
            .saying("Request has expired"),
        // The Hub binds a link to the range that it was resolved with.
        _ if !allows("range", request.headers.get("range")) => {
            Answer::status(403).saying("Auth failed: invalid range")
        }
        Some(content) if allows("method", Some(&request.method)) => {
            web::file(&state.manner, request, &path, content).with("ETag", "\"not-the-digest\"")
        }
        _ => Answer::status(403),
    }
}
