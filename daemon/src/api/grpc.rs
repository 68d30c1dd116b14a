//! The service `modelcache.v1.NodeCache`.

use std::sync::Arc;

use futures::{StreamExt, stream::BoxStream};
use modelcache_proto::{
    status::from_error,
    v1::{
        EnsureRequest, EnsureResponse, ListRequest, ListResponse, LookupRequest, LookupResponse,
        node_cache_server::{NodeCache, NodeCacheServer},
    },
};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status};

use super::handler::Handler;

pub struct Service(Arc<Handler>);

pub fn server(handler: Arc<Handler>) -> NodeCacheServer<Service> {
    NodeCacheServer::new(Service(handler))
}

#[tonic::async_trait]
impl NodeCache for Service {
    type EnsureStream = BoxStream<'static, Result<EnsureResponse, Status>>;

    async fn lookup(
        &self,
        request: Request<LookupRequest>,
    ) -> Result<Response<LookupResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        let query = self.0.authorize(metadata.as_ref(), request)?;
        Ok(Response::new(self.0.lookups.lookup(&query).await.answer))
    }

    async fn ensure(
        &self,
        request: Request<EnsureRequest>,
    ) -> Result<Response<Self::EnsureStream>, Status> {
        let (metadata, _, request) = request.into_parts();
        let query = self.0.authorize(metadata.as_ref(), request.into())?;

        // The channel holds only the latest answer, so a caller that does not read costs no memory.
        let (sender, latest) = watch::channel(Ok(LookupResponse::default()));
        let handler = self.0.clone();
        tokio::spawn(async move {
            let send_progress = |answer| {
                let _ = sender.send(Ok(answer));
            };
            tokio::select! {
                () = sender.closed() => {}
                outcome = handler.ensurer.ensure(&query, send_progress) => {
                    let _ = sender.send(outcome);
                }
            }
        });
        let answers = WatchStream::from_changes(latest)
            .map(|answer| answer.map(Into::into).map_err(from_error));
        Ok(Response::new(answers.boxed()))
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<ListResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        Ok(Response::new(
            self.0.list(metadata.as_ref(), request).await?,
        ))
    }
}
