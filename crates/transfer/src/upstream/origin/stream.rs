//! Reads a whole file over one connection. It never yields to another batch, since a server may
//! close a connection that is not read.

use modelcache_manifest::{Error, Reason, Result};
use modelcache_origin::Body;
use modelcache_store::hash::PIECE_BYTES;

use super::{OriginReader, WholeFile};
use crate::{pipeline::PieceWriter, verdict::End};

/// The connection is not read while more than this waits for the hash.
const MAX_BACKLOG_BYTES: u64 = 16 << 20;

/// `opened` is a body that has arrived already.
pub async fn read(reader: &OriginReader, mut opened: Option<WholeFile>) -> Result<End> {
    let context = &reader.context;
    let retry_policy = &context.retry_policy;
    let start = reader.input.position().written;
    let mut writer = PieceWriter::new(reader.input.clone(), start, None, None);
    context.progress.set(start);

    let mut failures = 0;
    loop {
        let pieces_before = writer.position() / PIECE_BYTES as u64;
        let outcome = match opened.take() {
            Some(body) => receive(reader, *body, &mut writer).await,
            None => match reader.source.open(None).await {
                Ok(body) => receive(reader, body, &mut writer).await,
                Err(error) => Err(error),
            },
        };
        let error = match outcome {
            Ok(end) => return writer.finish().await.map(|()| end),
            Err(error) if context.is_resumable() => error,
            Err(error) => return Err(error),
        };
        if writer.position() / PIECE_BYTES as u64 > pieces_before {
            retry_policy.progressed();
            failures = 0;
        }
        retry_policy.after(error, failures).await?;
        failures += 1;
    }
}

/// A range starts where the writer is. Of an entire file, it skips what the writer has already.
async fn receive(reader: &OriginReader, mut body: Body, writer: &mut PieceWriter) -> Result<End> {
    let context = &reader.context;
    let mut to_skip = if body.is_range() {
        0
    } else {
        writer.position()
    };
    while let Some(chunk) = body.next().await? {
        context.resources.from_origins.admit(chunk.len()).await;
        let skipped = to_skip.min(chunk.len() as u64);
        to_skip -= skipped;
        let rest = chunk.slice(skipped as usize..);
        context.progress.add_from_origin(rest.len());
        writer.write(rest).await?;
        reader
            .input
            .until_backlog_is_at_most(MAX_BACKLOG_BYTES)
            .await;
    }

    if to_skip > 0 {
        let message = "the origin sent less of the file than it did before; \
                       check the origin and the way to it";
        return Err(Error::new(Reason::OriginUnavailable, message));
    }
    Ok(if body.has_certain_end() {
        End::Certain
    } else {
        End::Unconfirmed
    })
}
