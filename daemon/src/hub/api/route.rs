//! Parses a request's method and URL into what it asks for. No I/O.

use axum::http::{Method, StatusCode, Uri};
use modelcache_manifest::{RelPath, checked_revision};
use modelcache_origin::mirror::{Repo, RepoKind};
use percent_encoding::percent_decode_str;
use url::form_urlencoded;

use super::Failure;

pub const MAIN: &str = "main";
const MAX_OPTIONS: usize = 64;
const MAX_OPTION_BYTES: usize = 64;
const MAX_PATHS: usize = 1000;

#[derive(Debug, PartialEq)]
pub struct Route {
    pub repo: Repo,
    pub revision: String,
    pub view: View,
}

#[derive(Debug, PartialEq)]
pub enum View {
    Info { options: Vec<(String, String)> },
    Refs { pull_requests: bool },
    Tree { folder: String, recursive: bool },
    PathsInfo { paths: Vec<String> },
    File(RelPath),
}

/// A path, split at the name of its view.
struct Parts<'a> {
    kind: RepoKind,
    name: &'a [&'a str],
    /// It is empty for a repository's own route.
    view: &'a str,
    rest: &'a [&'a str],
}

impl Route {
    /// `body` is `None` if it was too large to read.
    pub fn parse(method: &Method, uri: &Uri, body: Option<&[u8]>) -> Result<Self, Failure> {
        let segments = uri.path().split('/').filter(|segment| !segment.is_empty());
        let decoded = segments.map(|segment| percent_decode_str(segment).decode_utf8());
        let decoded: Vec<_> = decoded
            .collect::<Result<_, _>>()
            .map_err(|_| bad_request("the path is not UTF-8; encode it as that"))?;
        let segments: Vec<&str> = decoded.iter().map(|segment| &**segment).collect();
        let parts = Parts::of(&segments);

        let is_paths_info = parts
            .as_ref()
            .is_some_and(|parts| parts.view == "paths-info");
        let reads = match *method {
            Method::GET | Method::HEAD => true,
            Method::POST => is_paths_info,
            _ => false,
        };
        if !reads {
            let message = "modelcache's Hub endpoint only reads; unset HF_ENDPOINT to upload or \
                           to change a repository";
            return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, message));
        }
        if segments.contains(&"xet-read-token") && parts.is_none() {
            let message = "modelcache's Hub endpoint does not speak Xet; set HF_HUB_DISABLE_XET=1";
            return Err(Failure::new(StatusCode::NOT_IMPLEMENTED, message));
        }
        let query = uri.query().unwrap_or_default().as_bytes();
        parts.ok_or_else(unsupported)?.into_route(query, body)
    }
}

impl<'a> Parts<'a> {
    fn of(segments: &'a [&'a str]) -> Option<Self> {
        const API_VIEWS: &[&str] = &["revision", "refs", "tree", "paths-info"];
        const FILE_VIEWS: &[&str] = &["resolve"];

        let (kind, views, path) = match segments {
            ["api", "models", path @ ..] => (RepoKind::Model, API_VIEWS, path),
            ["api", "datasets", path @ ..] => (RepoKind::Dataset, API_VIEWS, path),
            ["api" | "spaces" | "kernels" | "buckets", ..] => return None,
            ["datasets", path @ ..] => (RepoKind::Dataset, FILE_VIEWS, path),
            path => (RepoKind::Model, FILE_VIEWS, path),
        };
        // The oldest repositories have no owner.
        let is_view_at = |index: &usize| path.get(*index).is_some_and(|view| views.contains(view));
        let (name, view, rest) = match [2, 1].into_iter().find(is_view_at) {
            Some(index) => (&path[..index], path[index], &path[index + 1..]),
            None if views == API_VIEWS && matches!(path.len(), 1 | 2) => (path, "", &[][..]),
            None => return None,
        };
        Some(Self {
            kind,
            name,
            view,
            rest,
        })
    }

    fn into_route(self, query: &[u8], body: Option<&[u8]>) -> Result<Route, Failure> {
        let repo = Repo {
            kind: self.kind,
            name: self.name.join("/").parse()?,
        };
        let (revision, path) = match self.rest {
            [] => (MAIN.into(), String::new()),
            ["refs", kind, name, path @ ..] => (format!("refs/{kind}/{name}"), path.join("/")),
            [revision, path @ ..] => (revision.to_string(), path.join("/")),
        };
        let view = match self.view {
            "resolve" => View::File(path.parse()?),
            "tree" => View::Tree {
                folder: checked_folder(&path)?,
                recursive: is_set(query, "recursive"),
            },
            _ if !path.is_empty() => return Err(unsupported()),
            "refs" => View::Refs {
                pull_requests: is_set(query, "include_prs"),
            },
            "paths-info" => View::PathsInfo {
                paths: paths_in(body)?,
            },
            _ => View::Info {
                options: options_in(query)?,
            },
        };
        Ok(Route {
            repo,
            revision: checked_revision(revision)?,
            view,
        })
    }
}

fn checked_folder(path: &str) -> Result<String, Failure> {
    Ok(match path.trim_matches('/') {
        "" => String::new(),
        path => path.parse::<RelPath>()?.into(),
    })
}

fn is_set(query: &[u8], flag: &str) -> bool {
    form_urlencoded::parse(query)
        .any(|(name, value)| name == flag && (value == "1" || value.eq_ignore_ascii_case("true")))
}

/// Other parameters are dropped, so that none of a caller's secrets is passed on.
fn options_in(query: &[u8]) -> Result<Vec<(String, String)>, Failure> {
    let parameters = form_urlencoded::parse(query).into_owned();
    let mut options: Vec<_> = parameters
        .filter(|(name, _)| matches!(&**name, "blobs" | "expand" | "expand[]" | "securityStatus"))
        .collect();
    options.sort();
    options.dedup();
    if options.len() > MAX_OPTIONS
        || options
            .iter()
            .any(|(_, value)| value.len() > MAX_OPTION_BYTES)
    {
        return Err(bad_request(
            "ask for at most 64 fields, each named in 64 bytes",
        ));
    }
    Ok(options)
}

/// The Python client sends a form, and others send JSON.
fn paths_in(body: Option<&[u8]>) -> Result<Vec<String>, Failure> {
    #[derive(serde::Deserialize)]
    struct Json {
        paths: Vec<String>,
    }

    let too_many = || {
        let message = "ask for at most 1,000 paths at once, in 128 KiB with a Content-Length";
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let body = body.ok_or_else(too_many)?;
    let paths = if body.trim_ascii_start().starts_with(b"{") {
        let json: Json = serde_json::from_slice(body)
            .map_err(|_| bad_request("the body has no list of paths; send one as `paths`"))?;
        json.paths
    } else {
        let fields = form_urlencoded::parse(body).filter(|(name, _)| name == "paths");
        fields.map(|(_, path)| path.into_owned()).collect()
    };
    if paths.len() > MAX_PATHS {
        return Err(too_many());
    }
    paths.iter().map(|path| checked_folder(path)).collect()
}

fn bad_request(message: &str) -> Failure {
    Failure::new(StatusCode::BAD_REQUEST, message)
}

fn unsupported() -> Failure {
    let message = "modelcache's Hub endpoint serves only the files and listings of models and \
                   datasets; unset HF_ENDPOINT for anything else";
    Failure::new(StatusCode::NOT_IMPLEMENTED, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(request: &str) -> String {
        let (method, target) = request.split_once(' ').unwrap();
        let body = b"paths=a%2Fb&paths=c%2F&expand=false";
        match Route::parse(
            &method.parse().unwrap(),
            &target.parse().unwrap(),
            Some(body),
        ) {
            Ok(route) => format!("{} {} {:?}", route.repo, route.revision, route.view),
            Err(failure) => failure.status.as_str().into(),
        }
    }

    #[test]
    fn the_routes_of_real_clients_are_understood() {
        for (request, expected) in [
            ("GET /api/models/o/m", "o/m main Info { options: [] }"),
            (
                "GET /api/models/gpt2/revision/v1",
                "gpt2 v1 Info { options: [] }",
            ),
            (
                "GET //api/datasets/o/d?token=secret&blobs=True",
                r#"datasets/o/d main Info { options: [("blobs", "True")] }"#,
            ),
            (
                "GET /api/models/o/m/refs",
                "o/m main Refs { pull_requests: false }",
            ),
            (
                "GET /api/models/o/tree/tree/refs%2Fpr%2F1/a%2Fb?recursive=True",
                r#"o/tree refs/pr/1 Tree { folder: "a/b", recursive: true }"#,
            ),
            (
                "POST /api/datasets/o/d/paths-info/main",
                r#"datasets/o/d main PathsInfo { paths: ["a/b", "c"] }"#,
            ),
            (
                "HEAD /gpt2/resolve/main/a%20b/c",
                r#"gpt2 main File(RelPath("a b/c"))"#,
            ),
            (
                "GET /datasets/o/d/resolve/refs/convert/parquet/0.parquet?download=true",
                r#"datasets/o/d refs/convert/parquet File(RelPath("0.parquet"))"#,
            ),
        ] {
            assert_eq!(parse(request), expected);
        }
    }

    #[test]
    fn writes_other_routes_and_unsafe_paths_are_refused() {
        for (request, status) in [
            ("POST /api/repos/create", "405"),
            ("POST /api/models/o/m/commit/main", "405"),
            ("DELETE /api/models/o/m/paths-info/main", "405"),
            ("GET /api/whoami-v2", "501"),
            ("GET /api/models", "501"),
            ("GET /api/models/o/m/xet-read-token/main", "501"),
            ("GET /spaces/o/s/resolve/main/app.py", "501"),
            ("GET /o/m/resolve/main", "400"),
            ("GET /o/m/resolve/main/%2E%2E/%2E%2E/x", "400"),
            ("GET /o/m/resolve/%2E%2E/x", "400"),
            ("GET /api/models/%2E%2E/m", "400"),
            ("GET /api/models/o/m/tree/main/a%0D%0Ab", "400"),
            ("GET /o/m/resolve/main/%FF", "400"),
        ] {
            assert_eq!(parse(request), status, "{request}");
        }
    }
}
