//! Answers HEAD and GET of a file.

use std::{io, sync::Arc};

use axum::http::{HeaderMap, Method, StatusCode, header};
use futures::{StreamExt, TryStreamExt, stream};
use modelcache_manifest::RelPath;
use modelcache_origin::mirror::Entry;
use modelcache_transport::file_server::{Body, Part, Request, Response};

use super::{
    Api, Failure, Opened,
    failure::{REPO_COMMIT, set_text},
    range,
};
use crate::hub::{
    Caller,
    files::{HubFile, Wanted},
    metadata::HubRevision,
    shared::SharedRevision,
};

/// The Python client refuses a larger file without Xet, but only if HEAD has stated the size.
const MAX_STATED_BYTES: u64 = 50_000_000_000;

/// What the headers say of a file.
struct Described<'a> {
    commit: &'a str,
    etag: &'a str,
    size: u64,
}

impl Api {
    pub(super) async fn send_file(
        &self,
        caller: &Caller,
        opened: &Opened,
        path: &RelPath,
        request: &Request,
    ) -> Result<Response, Failure> {
        match opened {
            Opened::Hub(hub) => self.send_hub_file(caller, hub, path, request).await,
            Opened::Shared(shared) => self.send_shared_file(shared, path, request).await,
        }
    }

    async fn send_shared_file(
        &self,
        shared: &SharedRevision,
        path: &RelPath,
        request: &Request,
    ) -> Result<Response, Failure> {
        let sealed = shared.file(path)?;
        let described = Described {
            commit: &shared.commit,
            etag: &sealed.sha256.to_string(),
            size: sealed.size,
        };
        if request.method == Method::HEAD {
            return Ok(described.head());
        }
        let (wanted, mut response) = described.get(&request.headers)?;
        let file = self.shared.open_file(shared, sealed).await?;
        self.metrics.files_from_disk.inc();
        response.body = Body::Stream {
            length: wanted.length(),
            parts: stream::iter([Ok(Part::File(file, wanted.range))]).boxed(),
        };
        Ok(response)
    }

    async fn send_hub_file(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        path: &RelPath,
        request: &Request,
    ) -> Result<Response, Failure> {
        let commit = &hub.info.commit;
        let entry = self.metadata.entry(caller, hub, path.as_str()).await?;
        let entry = entry.filter(Entry::is_file);
        let entry = entry.ok_or_else(|| Failure::no_entry(Some(commit), "Entry not found"))?;
        self.metadata.check_access(caller, hub, path).await?;
        self.approve_file(caller, hub, &entry).await?;

        let file = Arc::new(self.files.describe(caller, hub, entry.pinned()?));
        let described = Described {
            commit,
            etag: entry.etag(),
            size: file.size(),
        };
        if request.method == Method::HEAD {
            return Ok(described.head());
        }
        let (wanted, mut response) = described.get(&request.headers)?;
        if wanted.length() > 0 {
            response.body = self.start_body(caller, file, wanted).await?;
        }
        Ok(response)
    }

    /// Waits for the first part, so that an early failure gets a status and a message.
    async fn start_body(
        &self,
        caller: &Caller,
        file: Arc<HubFile>,
        wanted: Wanted,
    ) -> Result<Body, Failure> {
        let length = wanted.length();
        let mut parts = self.files.clone().stream(caller.address, file, wanted);
        let first = parts.try_next().await?;
        let rest = parts.map_err(|_| io::Error::other("the file has failed"));
        Ok(Body::Stream {
            length,
            parts: stream::iter(first.map(Ok)).chain(rest).boxed(),
        })
    }
}

impl Described<'_> {
    /// It has no `Accept-Ranges`, so llama.cpp deletes what an earlier download has left. Those
    /// bytes may have come unverified from another node.
    fn head(&self) -> Response {
        let mut response = self.response();
        response.body = Body::Omitted(Some(self.size).filter(|size| *size <= MAX_STATED_BYTES));
        response
    }

    /// Returns the bytes to send, and the response without them.
    fn get(&self, headers: &HeaderMap) -> Result<(Wanted, Response), Failure> {
        let mut response = self.response();
        let is_same_file = headers
            .get(header::IF_RANGE)
            .is_none_or(|etag| Some(etag) == response.headers.get(header::ETAG));
        let Some(range) = headers
            .get(header::RANGE)
            .filter(|_| is_same_file && self.size > 0)
        else {
            return Ok((Wanted::whole(self.size), response));
        };

        let wanted = range::parse(range.to_str().unwrap_or_default(), self.size)?;
        let sent = format!(
            "bytes {}-{}/{}",
            wanted.range.start,
            wanted.range.end - 1,
            self.size
        );
        set_text(&mut response.headers, header::CONTENT_RANGE, &sent);
        response.status = StatusCode::PARTIAL_CONTENT;
        Ok((wanted, response))
    }

    fn response(&self) -> Response {
        let mut headers = HeaderMap::new();
        set_text(
            &mut headers,
            header::CONTENT_TYPE,
            "application/octet-stream",
        );
        set_text(&mut headers, header::ETAG, &format!("\"{}\"", self.etag));
        set_text(&mut headers, REPO_COMMIT, self.commit);
        Response {
            status: StatusCode::OK,
            headers,
            body: Body::Bytes(Default::default()),
        }
    }
}
