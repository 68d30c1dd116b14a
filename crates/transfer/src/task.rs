//! Runs work on other tasks and threads, inside the caller's tracing span.

use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

/// Runs `work` on one of the runtime's threads for blocking calls.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let span = Span::current();
    join(tokio::task::spawn_blocking(move || span.in_scope(work))).await
}

/// Waits for a task, and passes its panic on.
pub async fn join<T>(task: impl Future<Output = Result<T, JoinError>>) -> T {
    match task.await.map_err(JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // A task that is awaited is cancelled only when the runtime ends, and so is its waiter.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Spawns a task that is aborted when its handle is dropped.
pub(crate) fn spawn_owned<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(work.in_current_span()))
}
