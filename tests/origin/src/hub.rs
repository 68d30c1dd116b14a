//! The Hub's API and downloads, and the CDN that it redirects to.

use std::collections::{BTreeSet, HashMap};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use sha1::{Digest, Sha1};

use crate::{
    Access, Content, Shared, State,
    server::{Body, Request, Response},
    web,
};

#[derive(Default)]
pub struct Repo {
    /// The commit of each branch.
    branches: HashMap<String, String>,
    commits: HashMap<String, Tree>,
    pub access: Option<Access>,
}

/// The files of one commit.
struct Tree {
    /// The paths, in the order of the listing. A folder has no content.
    entries: Vec<(String, Option<Content>)>,
    by_path: HashMap<String, Content>,
    /// The list of files as JSON. It is prepared in advance, because for 100,000 files a busy
    /// machine would take longer to write it than a client waits.
    siblings: String,
}

impl Repo {
    pub fn push(&mut self, branch: &str, files: &[(&str, &Content)]) -> String {
        let mut hasher = Sha1::new_with_prefix(self.commits.len().to_string());
        for (path, content) in files {
            hasher.update(format!("{path} {}", content.sha256()));
        }
        let commit = hex::encode(hasher.finalize());

        self.commits.insert(commit.clone(), Tree::new(files));
        self.branches.insert(branch.into(), commit.clone());
        commit
    }
}

impl Tree {
    fn new(files: &[(&str, &Content)]) -> Self {
        let folders: BTreeSet<_> = files
            .iter()
            .filter_map(|(path, _)| Some(path.rsplit_once('/')?.0))
            .collect();
        let owned = files
            .iter()
            .map(|(path, content)| (path.to_string(), (*content).clone()));
        let folder_entries = folders.into_iter().map(|path| (path.to_string(), None));
        let file_entries = owned.clone().map(|(path, content)| (path, Some(content)));
        let siblings: Value = files
            .iter()
            .map(|(path, _)| json!({ "rfilename": path }))
            .collect();

        Self {
            entries: folder_entries.chain(file_entries).collect(),
            by_path: owned.collect(),
            siblings: siblings.to_string(),
        }
    }
}

/// Percent-encodes a path, and keeps its slashes.
pub fn escape(path: &str) -> String {
    const KEPT: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC
        .remove(b'/')
        .remove(b'.')
        .remove(b'-')
        .remove(b'_');
    utf8_percent_encode(path, KEPT).to_string()
}

fn as_json(text: String) -> Response {
    Response {
        body: Body::Text(text),
        ..Response::status(200).with("Content-Type", "application/json")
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

/// An error with the Hub's code and message, or a bare 404 if the origin gives no error codes.
fn refuse(state: &State, status: u16, code: &str) -> Response {
    if state.behavior.gives_no_error_codes {
        return Response::status(404);
    }
    Response::status(status)
        .with("X-Error-Code", code)
        .with("X-Error-Message", message_for(code))
}

/// What the path of a request to the Hub names.
struct Target<'a> {
    /// The repository, as `owner/model`.
    repo: String,
    /// `revision`, `tree` or `resolve`, in a valid request.
    view: &'a str,
    revision: &'a str,
    /// The file's path. It is empty in a request to the API.
    path: String,
}

impl<'a> Target<'a> {
    fn parse(request: &'a Request, prefix: &str) -> Option<Self> {
        let mut segments = request.segments.iter().map(String::as_str);
        for expected in prefix.split('/').skip(1) {
            if segments.next() != Some(expected) {
                return None;
            }
        }

        let segments: Vec<&'a str> = segments.collect();
        match segments[..] {
            ["api", "models", owner, model] => Some(Self {
                repo: format!("{owner}/{model}"),
                view: "revision",
                revision: "main",
                path: String::new(),
            }),
            ["api", "models", owner, model, view, revision] => Some(Self {
                repo: format!("{owner}/{model}"),
                view,
                revision,
                path: String::new(),
            }),
            [owner, model, "resolve", revision, ref path @ ..] => Some(Self {
                repo: format!("{owner}/{model}"),
                view: "resolve",
                revision,
                path: path.join("/"),
            }),
            _ => None,
        }
    }
}

/// Answers a request to the Hub.
pub fn respond(state: &State, shared: &Shared, request: &Request) -> Response {
    let Some(target) = Target::parse(request, &state.behavior.prefix) else {
        return Response::status(404);
    };
    let Some(repo) = state.repos.get(&target.repo) else {
        return refuse(state, 404, "RepoNotFound");
    };

    let authorization = request.headers.get("authorization");
    let lacks = |token: &str| authorization != Some(&format!("Bearer {token}"));
    let masks = match &repo.access {
        Some(Access::Private { token }) if lacks(token) => return Response::status(401),
        Some(Access::Gated { token, .. }) if lacks(token) && target.view == "resolve" => {
            return refuse(state, 403, "GatedRepo");
        }
        Some(Access::Gated { token, masks }) => *masks && lacks(token),
        _ => false,
    };

    let commit = repo
        .branches
        .get(target.revision)
        .map_or(target.revision, String::as_str);
    let Some(tree) = repo.commits.get(commit) else {
        return refuse(state, 404, "RevisionNotFound");
    };

    match (target.view, tree.by_path.get(&target.path)) {
        ("revision", _) => as_json(format!(
            r#"{{"id": {}, "sha": "{commit}", "siblings": {}}}"#,
            json!(target.repo),
            tree.siblings
        )),
        ("tree", _) => {
            let url = listing_url(state, shared, request, &target.repo, commit);
            listing_page(state, request, tree, masks, &url)
        }
        ("resolve", Some(content)) if content.is_lfs() => {
            let link = signed_link(state, shared, request, &target, commit);
            Response::status(302)
                .with("Location", link)
                .with("X-Repo-Commit", commit)
                .with("X-Linked-ETag", format!("\"{}\"", content.sha256()))
                .with("X-Linked-Size", content.size())
        }
        ("resolve", Some(content)) => web::file(&state.behavior, request, &target.path, content)
            .with("X-Repo-Commit", commit)
            .with("ETag", format!("\"{}\"", content.git_blob())),
        _ => refuse(state, 404, "EntryNotFound"),
    }
}

/// The URL, without its query, at which a listing's further pages are found.
fn listing_url(
    state: &State,
    shared: &Shared,
    request: &Request,
    repo: &str,
    commit: &str,
) -> String {
    match &state.behavior.upstream {
        Some(upstream) => format!("{upstream}/api/models/{repo}/tree/{commit}"),
        None => format!("{}/{}", shared.url(shared.hub), request.segments.join("/")),
    }
}

/// The page of a listing that starts at the request's cursor. Its `Link` header names the next.
fn listing_page(state: &State, request: &Request, tree: &Tree, masks: bool, url: &str) -> Response {
    let start: usize = request
        .query
        .get("cursor")
        .and_then(|cursor| cursor.parse().ok())
        .unwrap_or(0);
    let page_size = state.behavior.page_size.unwrap_or(1000);
    let end = tree.entries.len().min(start + page_size);

    let entries: Value = tree.entries[start..end]
        .iter()
        .map(|(path, content)| entry(path, content.as_ref(), masks))
        .collect();
    let page = as_json(entries.to_string());
    if end < tree.entries.len() {
        let next = format!("{url}?recursive=true&cursor={end}");
        page.with("Link", format!("<{next}>; rel=\"next\""))
    } else {
        page
    }
}

/// The download link to a file on the CDN.
fn signed_link(
    state: &State,
    shared: &Shared,
    request: &Request,
    target: &Target<'_>,
    commit: &str,
) -> String {
    let cdn = shared.url(shared.cdn);
    let repo = &target.repo;
    let path = escape(&target.path);
    let generation = state.link_generation;

    let mut link = format!("{cdn}/{repo}/{commit}/{path}?signature=SECRET{generation}");
    if let Some(range) = request.headers.get("range") {
        link += &format!("&range={}", escape(range));
    }
    if state.behavior.signs_method {
        link += &format!("&method={}", request.method);
    }
    link
}

/// One entry of a listing.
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

/// Answers a request to the CDN.
pub fn cdn(state: &State, request: &Request) -> Response {
    let [owner, model, commit, path @ ..] = &request.segments[..] else {
        return Response::status(404);
    };

    let current_signature = format!("SECRET{}", state.link_generation);
    if request.query.get("signature") != Some(&current_signature) {
        let status = state.behavior.status_of_expiry.unwrap_or(403);
        return Response::status(status).with_text("Request has expired");
    }

    let link_allows = |name: &str, used: Option<&String>| {
        request
            .query
            .get(name)
            .is_none_or(|signed| Some(signed) == used)
    };
    // The Hub binds a signed link to the range that it was resolved with.
    if !link_allows("range", request.headers.get("range")) {
        return Response::status(403).with_text("Auth failed: invalid range");
    }
    if !link_allows("method", Some(&request.method)) {
        return Response::status(403);
    }

    let path = path.join("/");
    let content = state
        .repos
        .get(&format!("{owner}/{model}"))
        .and_then(|repo| repo.commits.get(commit)?.by_path.get(&path));
    let Some(content) = content else {
        return Response::status(403);
    };
    web::file(&state.behavior, request, &path, content).with("ETag", "\"not-the-digest\"")
}
