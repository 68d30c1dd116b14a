//! The service `modelcache.internal.v1.Uploads`.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use modelcache_manifest::{Error, Evidence, ModelKey, Name, Reason, Result, human};
use modelcache_proto::{
    fleet::{
        UploadGrant, UploadRequest, UploadResponse,
        upload_response::Step,
        uploads_server::{Uploads, UploadsServer},
    },
    status::from_error,
};
use modelcache_transfer::Progress;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use super::{
    caller::{MAX_OFFER_BYTES, Requests, Responses, interrupted},
    receiver::{Incoming, Receiver},
};
use crate::{
    control::client::{ControlClient, OpenedUpload},
    tasks::Tasks,
};

/// Further uploads of a namespace wait for their turn.
const UPLOADS_PER_NAMESPACE: u64 = 8;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Service {
    receiver: Arc<Receiver>,
    control: ControlClient,
    tasks: Tasks,
    slots: Arc<Mutex<HashMap<Name, Weak<Semaphore>>>>,
}

pub fn server(
    receiver: Arc<Receiver>,
    control: ControlClient,
    tasks: Tasks,
) -> UploadsServer<Service> {
    UploadsServer::new(Service {
        receiver,
        control,
        tasks,
        slots: Arc::default(),
    })
}

/// A call whose grant is good.
struct Call {
    model: ModelKey,
    grant: UploadGrant,
    opened: OpenedUpload,
    offer_bytes: u64,
    requests: Requests,
    responses: Responses,
}

#[tonic::async_trait]
impl Uploads for Service {
    type UploadStream = UnboundedReceiverStream<Result<UploadResponse, Status>>;

    async fn upload(
        &self,
        request: Request<Streaming<UploadRequest>>,
    ) -> Result<Response<Self::UploadStream>, Status> {
        let (responses, stream) = mpsc::unbounded_channel();
        let responses = Responses(responses);
        let opening = self.open(Requests(request.into_inner()), responses.clone());
        let call = opening.await.map_err(from_error)?;

        let service = self.clone();
        let span = tracing::error_span!(parent: None, "upload", model = %call.model);
        let serve = async move {
            let Err(mut error) = service.serve(call).await else {
                return;
            };
            if service.tasks.shutdown.is_cancelled() {
                error = Error::new(
                    Reason::ControlPlaneUnavailable,
                    "the daemon is stopping; try again",
                );
            }
            tracing::warn!(reason = %error.reason, "{error}");
            service.receiver.cache.metrics.count_failure(error.reason);
            let _ = responses.0.send(Err(from_error(error)));
        };
        self.tasks.spawn(serve.instrument(span));
        Ok(Response::new(UnboundedReceiverStream::new(stream)))
    }
}

impl Service {
    /// Nothing but the header is read before the control plane has accepted the grant.
    async fn open(&self, mut requests: Requests, responses: Responses) -> Result<Call> {
        let header = requests.header().await?;
        let grant = header.grant.unwrap_or_default();
        Ok(Call {
            opened: self.control.open_upload(&grant).await?,
            model: ModelKey::parse_stored(&grant.namespace, &grant.name)?,
            grant,
            offer_bytes: header.offer_bytes,
            requests,
            responses,
        })
    }

    fn slots_of(&self, namespace: &Name) -> Arc<Semaphore> {
        let mut by_namespace = self.slots.lock().unwrap();
        if let Some(slots) = by_namespace.get(namespace).and_then(Weak::upgrade) {
            return slots;
        }

        let slots = Arc::new(Semaphore::new(UPLOADS_PER_NAMESPACE as usize));
        by_namespace.retain(|_, slots| slots.strong_count() > 0);
        by_namespace.insert(namespace.clone(), Arc::downgrade(&slots));
        slots
    }

    /// Runs a step that may be dropped at any point.
    async fn unless_ended<T>(
        &self,
        responses: &Responses,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            outcome = step => outcome,
            () = responses.0.closed() => Err(interrupted()),
            () = self.tasks.shutdown.cancelled() => Err(Error::stopped()),
        }
    }

    async fn serve(&self, call: Call) -> Result<()> {
        let Call {
            model,
            grant,
            opened,
            offer_bytes,
            mut requests,
            responses,
        } = call;
        let slots = self.slots_of(&model.namespace);
        let beginning = async {
            let slot = slots.acquire_many(slots_needed(offer_bytes)).await;
            let mut offer = requests.offer(offer_bytes).await?;
            offer.evidence = offer.evidence.untrusted();
            self.control.check_upload(&grant, &offer).await?;
            Ok((
                slot,
                Incoming::new(&model, opened.identity, opened.scope, offer)?,
            ))
        };
        let (_slot, incoming) = self.unless_ended(&responses, beginning).await?;

        let progress = Progress::default();
        let (requester, pending) = responses.range_requester();
        let receiving =
            self.receiver
                .receive(&incoming, requester, &progress, &self.tasks.shutdown);
        let received = tokio::select! {
            outcome = receiving => outcome?,
            never = requests.fill(pending) => match never {},
            never = report_progress(&progress, &responses) => match never {},
        };

        let mut offer = incoming.offer.clone();
        if let Some(contents) = received.unpacked_contents().await? {
            offer.evidence = Evidence::from(contents).after(&offer.evidence);
            let checking = self.control.check_upload(&grant, &offer);
            self.unless_ended(&responses, checking).await?;
        }

        responses.send(Step::Confirm(true));
        self.unless_ended(&responses, requests.confirmation())
            .await?;
        let _reserved = received.publish().await?;

        let committing = self.control.commit_upload(&grant, &offer);
        self.tasks
            .shutdown
            .run_until_cancelled(committing)
            .await
            .ok_or_else(Error::stopped)??;
        let revision = incoming.id.revision();
        tracing::info!(
            "received revision {revision}, with {} sent",
            human(progress.traffic().origin_bytes)
        );
        responses.send(Step::Revision(revision));
        self.tasks
            .shutdown
            .run_until_cancelled(self.receiver.wake_replica(&incoming.id))
            .await;
        Ok(())
    }
}

/// A long offer takes several slots, so that a namespace's offers together stay within the limit
/// of one.
fn slots_needed(offer_bytes: u64) -> u32 {
    let slots = offer_bytes.div_ceil(MAX_OFFER_BYTES / UPLOADS_PER_NAMESPACE);
    slots.clamp(1, UPLOADS_PER_NAMESPACE) as u32
}

async fn report_progress(progress: &Progress, responses: &Responses) -> Infallible {
    let mut reported = 0;
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        if progress.done() != reported {
            reported = progress.done();
            responses.send(Step::BytesDone(reported));
        }
    }
}
