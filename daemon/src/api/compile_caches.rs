//! The service `modelcache.internal.v1.CompileCaches`. The control plane decides which archive a
//! pod gets, and the daemon sends that from its own disk.

use std::{path::Path, sync::Arc};

use modelcache_manifest::{Error, ModelKey, Reason, Result, compile_cache::ARCHIVE};
use modelcache_origin::local::LocalFile;
use modelcache_proto::{
    fleet::{
        AdviseRequest, AdviseResponse, Finding, RestoreRequest, RestoreResponse,
        compile_caches_server::{CompileCaches, CompileCachesServer},
        restore_response::Step,
    },
    status::from_error,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{
    handler::Handler,
    query::{Query, Subject},
};
use crate::replicas::id::ReplicaId;

/// How many chunks are read ahead of the connection.
const READ_AHEAD: usize = 2;
/// A request has only a few numbers and a message.
const MAX_REQUEST_BYTES: usize = 16 << 10;

type Responses = mpsc::Sender<Result<RestoreResponse, Status>>;

pub struct Service(Arc<Handler>);

pub fn server(handler: Arc<Handler>) -> CompileCachesServer<Service> {
    CompileCachesServer::new(Service(handler)).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl CompileCaches for Service {
    type RestoreStream = ReceiverStream<Result<RestoreResponse, Status>>;

    async fn restore(
        &self,
        request: Request<RestoreRequest>,
    ) -> Result<Response<Self::RestoreStream>, Status> {
        let handler = self.0.clone();
        let pod = handler.auth.authenticate_pod(request.metadata().as_ref())?;
        let namespace = pod.namespace.clone();
        let finding = handler.ensurer.control.find_compile_cache(pod).await;
        let finding = finding.map_err(from_error)?;

        let (responses, stream) = mpsc::channel(READ_AHEAD);
        send(&responses, Step::Finding(finding.clone())).await;
        if finding.miss.is_empty() {
            tokio::spawn(async move {
                tokio::select! {
                    () = responses.closed() => {}
                    outcome = send_archive(&handler, &namespace, &finding, &responses) => {
                        if let Err(error) = outcome {
                            let _ = responses.send(Err(from_error(error))).await;
                        }
                    }
                }
            });
        }
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn advise(
        &self,
        request: Request<AdviseRequest>,
    ) -> Result<Response<AdviseResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        let pod = self.0.auth.authenticate_pod(metadata.as_ref())?;
        let control = &self.0.ensurer.control;
        let advice = control.advise_compile_cache(pod, request).await;
        advice.map(Response::new).map_err(from_error)
    }
}

async fn send(responses: &Responses, step: Step) {
    let response = RestoreResponse { step: Some(step) };
    let _ = responses.send(Ok(response)).await;
}

/// It first fetches the archive from peers, if the node lacks it. The caller checks the digest.
async fn send_archive(
    handler: &Handler,
    namespace: &str,
    finding: &Finding,
    responses: &Responses,
) -> Result<()> {
    let key = ModelKey::of_compile_cache(namespace, &finding.name)?;
    let id = ReplicaId::new(&key, finding.pin.parse()?);
    let query = Query {
        namespace: key.namespace,
        subject: Subject::Name(key.name),
    };
    let hit = handler.ensurer.ensure(&query, drop).await?;

    let view = handler.ensurer.replicas.view();
    let record = view.find(&id).and_then(|replica| replica.record());
    let Some(archive) = record.as_ref().and_then(|record| record.files().first()) else {
        let message = "the archive has just been replaced";
        return Err(Error::new(Reason::SourceChanged, message));
    };
    send(responses, Step::Sha256(archive.sha256.to_string())).await;

    let file = Arc::new(LocalFile::at(&Path::new(&hit.path).join(ARCHIVE))?);
    let mut body = file.body(0..archive.size);
    while let Some(chunk) = body.next().await? {
        send(responses, Step::Data(chunk)).await;
    }
    Ok(())
}
