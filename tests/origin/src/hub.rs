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

/// A path with its content. A folder has none.
type Entry = (String, Option<Content>);

/// The files of one commit.
struct Tree {
    /// They are in the order of the listing.
    entries: Vec<Entry>,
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
            .flat_map(|(path, _)| path.match_indices('/').map(|(end, _)| &path[..end]))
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

    fn has_folder(&self, folder: &str) -> bool {
        folder.is_empty() || self.entries.iter().any(|(path, _)| path == folder)
    }

    fn list(&self, folder: &str, request: &Request) -> Vec<&Entry> {
        let is_recursive = is_recursive(request);
        if folder.is_empty() && is_recursive {
            return self.entries.iter().collect();
        }
        let prefix = format!("{folder}/");
        let is_listed = |(path, _): &&Entry| {
            let below = path.strip_prefix(prefix.trim_start_matches('/'));
            below.is_some_and(|below| is_recursive || !below.contains('/'))
        };
        self.entries.iter().filter(is_listed).collect()
    }
}

fn is_recursive(request: &Request) -> bool {
    let value = request.query.get("recursive");
    value.is_some_and(|value| value.eq_ignore_ascii_case("true"))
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
    /// The repository, as `owner/model` or `datasets/owner/name`.
    repo: String,
    /// `revision`, `refs`, `tree`, `paths-info` or `resolve`, in a valid request.
    view: &'a str,
    revision: &'a str,
    /// The path of the file, or of the folder to list.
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
        let (kind, is_api, rest) = match &segments[..] {
            ["api", "models", rest @ ..] => ("", true, rest),
            ["api", "datasets", rest @ ..] => ("datasets/", true, rest),
            ["datasets", rest @ ..] => ("datasets/", false, rest),
            rest => ("", false, rest),
        };
        let [owner, name, rest @ ..] = rest else {
            return None;
        };
        let (view, revision, path) = match rest {
            [] => ("revision", "main", rest),
            ["refs"] => ("refs", "main", &[][..]),
            [view, revision, path @ ..] => (*view, *revision, path),
            _ => return None,
        };
        (is_api != (view == "resolve")).then(|| Self {
            repo: format!("{kind}{owner}/{name}"),
            view,
            revision,
            path: path.join("/"),
        })
    }
}

/// Answers a request to the Hub.
pub fn respond(state: &State, shared: &Shared, request: &Request) -> Response {
    let Some(target) = Target::parse(request, &state.behavior.prefix) else {
        return Response::status(404);
    };
    if let Some(seconds) = state.behavior.throttles_for {
        return Response::status(429).with("RateLimit", format!(r#""api";r=0;t={seconds}"#));
    }
    let Some(repo) = state.repos.get(&target.repo) else {
        return refuse(state, 404, "RepoNotFound");
    };

    let authorization = request.headers.get("authorization");
    let lacks = |token: &str| authorization != Some(&format!("Bearer {token}"));
    // A gated repository's model card is public.
    let is_behind_gate = target.view == "resolve" && target.path != "README.md";
    let masks = match &repo.access {
        Some(Access::Private { token }) if lacks(token) => return Response::status(401),
        Some(Access::Gated { token, .. }) if lacks(token) && is_behind_gate => {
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
        ("revision", _) => description(&target, repo, commit, tree),
        ("refs", _) => refs(repo),
        // The Hub takes several paths. Olah, in the benchmark, asks for one at a time.
        ("paths-info", _) => {
            let is_asked_for = |(path, _): &&Entry| request.query.get("paths") == Some(path);
            let found = tree.entries.iter().filter(is_asked_for);
            let entries = found.map(|(path, content)| entry(state, path, content.as_ref(), masks));
            as_json(Value::from_iter(entries).to_string())
        }
        ("tree", None) if tree.has_folder(&target.path) => {
            let url = listing_url(state, shared, request, &target.repo, commit);
            listing_page(
                state,
                request,
                &tree.list(&target.path, request),
                masks,
                &url,
            )
        }
        ("resolve", Some(content)) if content.is_lfs() => {
            let link = signed_link(state, shared, request, &target, commit);
            let redirect = Response::status(302)
                .with("Location", link)
                .with("X-Repo-Commit", commit)
                .with("X-Linked-ETag", format!("\"{}\"", content.sha256()))
                .with("X-Linked-Size", content.size());
            if state.behavior.offers_xet {
                let hub = shared.url(shared.hub);
                let route = format!("{hub}/api/models/{}/xet-read-token/{commit}", target.repo);
                return redirect
                    .with("X-Xet-Hash", content.sha256())
                    .with("X-Xet-Refresh-Route", route);
            }
            redirect
        }
        ("resolve", Some(content)) => web::file(&state.behavior, request, &target.path, content)
            .with("X-Repo-Commit", commit)
            .with("ETag", format!("\"{}\"", content.git_blob())),
        _ => refuse(state, 404, "EntryNotFound"),
    }
}

fn description(target: &Target<'_>, repo: &Repo, commit: &str, tree: &Tree) -> Response {
    let id = json!(target.repo.trim_start_matches("datasets/"));
    let private = matches!(repo.access, Some(Access::Private { .. }));
    let gated = match repo.access {
        Some(Access::Gated { .. }) => json!("manual"),
        _ => json!(false),
    };
    let access = format!(r#""private": {private}, "gated": {gated}"#);
    let siblings = &tree.siblings;
    as_json(format!(
        r#"{{"id": {id}, "sha": "{commit}", {access}, "siblings": {siblings}}}"#
    ))
}

fn refs(repo: &Repo) -> Response {
    let branch = |(name, commit): (&String, &String)| {
        let reference = format!("refs/heads/{name}");
        json!({ "name": name, "ref": reference, "targetCommit": commit })
    };
    let branches: Value = repo.branches.iter().map(branch).collect();
    as_json(json!({ "branches": branches, "tags": [], "converts": [] }).to_string())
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
fn listing_page(
    state: &State,
    request: &Request,
    listed: &[&Entry],
    masks: bool,
    url: &str,
) -> Response {
    let start: usize = request
        .query
        .get("cursor")
        .and_then(|cursor| cursor.parse().ok())
        .unwrap_or(0);
    let page_size = state.behavior.page_size.unwrap_or(1000);
    let end = listed.len().min(start + page_size);

    let entries: Value = listed[start..end]
        .iter()
        .map(|(path, content)| entry(state, path, content.as_ref(), masks))
        .collect();
    let page = as_json(entries.to_string());
    if end < listed.len() {
        let next = format!("{url}?recursive={}&cursor={end}", is_recursive(request));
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
fn entry(state: &State, path: &str, content: Option<&Content>, masks: bool) -> Value {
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
        if state.behavior.offers_xet {
            entry["xetHash"] = json!(oid);
        }
    }
    entry
}

/// Answers a request to the CDN.
pub fn cdn(state: &State, request: &Request) -> Response {
    let is_dataset = request.segments[0] == "datasets";
    let split = request
        .segments
        .split_at_checked(2 + usize::from(is_dataset));
    let Some((repo, [commit, path @ ..])) = split else {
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
        .get(&repo.join("/"))
        .and_then(|repo| repo.commits.get(commit)?.by_path.get(&path));
    let Some(content) = content else {
        return Response::status(403);
    };
    web::file(&state.behavior, request, &path, content).with("ETag", "\"not-the-digest\"")
}
