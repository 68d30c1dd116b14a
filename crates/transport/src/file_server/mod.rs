//! An HTTP/1.1 server for downloads, without TLS. The Hub endpoint runs on it.
//!
//! It does three things that hyper cannot:
//!
//! - It sends files with `sendfile`.
//! - It sends `100 Continue` while an answer takes long, since Hub clients give up after 10 s of
//!   silence.
//! - It holds back the end of a streamed body until the stream has succeeded, and sends some of
//!   those bytes one by one while the stream stalls.
//!
//! `request` reads a request, `response` writes its answer, and `admission` limits the connections.
//! Each connection has one task.

mod admission;
mod request;
mod response;
#[cfg(test)]
mod tests;

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use http::{Method, StatusCode};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::Semaphore,
};
use tokio_util::sync::CancellationToken;

use self::{admission::Admission, request::Received, response::Writer};
pub use self::{
    request::Request,
    response::{Body, Part, Response},
};

/// A client is sent something at least this often.
const KEEP_WAITING_INTERVAL: Duration = Duration::from_secs(3);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(200);
/// A connection that is closed with unread input is reset, and its client may lose the response.
const LINGER_TIME: Duration = Duration::from_secs(2);
/// The threads that are in `sendfile` at once. They wait for the disk, but never for a client.
const MAX_SENDING_THREADS: usize = 16;

pub trait Handler: Send + Sync + 'static {
    fn respond(&self, request: Request) -> BoxFuture<'_, Response>;

    /// Answers a request or a connection that is beyond a limit, or malformed.
    fn refuse(&self, status: StatusCode, message: &str) -> Response;

    /// Counts bytes of a body that have been sent.
    fn count_sent(&self, bytes: u64);
}

struct Server {
    handler: Arc<dyn Handler>,
    sending_threads: Semaphore,
}

pub(crate) async fn serve(
    socket: TcpListener,
    handler: Arc<dyn Handler>,
    shutdown: CancellationToken,
) {
    let admission = Admission::new();
    let server = Arc::new(Server {
        handler,
        sending_threads: Semaphore::new(MAX_SENDING_THREADS),
    });
    while let Some(accepted) = shutdown.run_until_cancelled(socket.accept()).await {
        let (stream, address) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let caller = address.ip().to_canonical();
        let Some(ticket) = admission.admit(caller) else {
            continue;
        };
        let server = server.clone();
        tokio::spawn(shutdown.clone().run_until_cancelled_owned(async move {
            // An error means that the client has gone, or that a body was cut on purpose.
            let _ = match ticket.refusal() {
                Some(message) => {
                    server
                        .refuse(stream, StatusCode::TOO_MANY_REQUESTS, message)
                        .await
                }
                None => server.converse(stream, caller).await,
            };
        }));
    }
}

impl Server {
    async fn converse(&self, mut stream: TcpStream, caller: IpAddr) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut input = Vec::new();
        loop {
            let request = match request::read(&mut stream, &mut input, caller).await? {
                Received::Request(request) => *request,
                Received::Invalid(status, message) => {
                    return self.refuse(stream, status, message).await;
                }
            };
            let is_head = request.method == Method::HEAD;
            let keeps_alive = request.keeps_alive;

            let response = self.await_response(&mut stream, request).await?;
            Writer::new(&mut stream, self)
                .send(response, is_head, keeps_alive)
                .await?;
            if !keeps_alive {
                return close(stream).await;
            }
        }
    }

    async fn await_response(
        &self,
        stream: &mut TcpStream,
        request: Request,
    ) -> io::Result<Response> {
        let takes_interim = request.takes_interim_responses;
        let mut responding = self.handler.respond(request);
        loop {
            match tokio::time::timeout(KEEP_WAITING_INTERVAL, &mut responding).await {
                Ok(response) => return Ok(response),
                Err(_) if takes_interim => Writer::new(stream, self).send_continue().await?,
                Err(_) => {}
            }
        }
    }

    async fn refuse(
        &self,
        mut stream: TcpStream,
        status: StatusCode,
        message: &str,
    ) -> io::Result<()> {
        let response = self.handler.refuse(status, message);
        Writer::new(&mut stream, self)
            .send(response, false, false)
            .await?;
        close(stream).await
    }
}

async fn close(mut stream: TcpStream) -> io::Result<()> {
    stream.shutdown().await?;
    let mut sink = tokio::io::sink();
    tokio::time::timeout(LINGER_TIME, tokio::io::copy(&mut stream, &mut sink)).await??;
    Ok(())
}
