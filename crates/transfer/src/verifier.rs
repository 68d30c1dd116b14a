//! Verifies the pieces that come from peers. Those that wait at the same time are hashed together,
//! in vector lanes, which takes about half the processor time.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use modelcache_store::{
    blob::Piece,
    hash::{Midstate, PIECE_BYTES, best_lane_count},
};
use tokio::sync::oneshot;

use crate::{buffers::Buffer, workers::WorkerPool};

/// A piece waits at most this long for others to fill the lanes.
const MAX_GATHERING_TIME: Duration = Duration::from_millis(100);

pub struct Verifier {
    hashing: WorkerPool,
    queue: Arc<Mutex<Vec<Job>>>,
    next_id: AtomicU64,
}

/// Takes a job out of the queue when its caller goes away.
struct Queued<'a> {
    queue: &'a Mutex<Vec<Job>>,
    id: u64,
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.queue.lock().unwrap().retain(|job| job.id != self.id);
    }
}

struct Job {
    id: u64,
    piece: Piece<Buffer>,
    outcome: oneshot::Sender<Option<Piece<Buffer>>>,
}

impl Verifier {
    pub fn new(hashing: WorkerPool) -> Self {
        Self {
            hashing,
            queue: Arc::default(),
            next_id: AtomicU64::new(0),
        }
    }

    /// Whether pieces at this rate, in bytes a second, fill the lanes soon enough to wait for them.
    pub fn is_worth_gathering(rate: f64) -> bool {
        rate * MAX_GATHERING_TIME.as_secs_f64() >= (best_lane_count() * PIECE_BYTES) as f64
    }

    /// Returns the piece if it is right. With `expects_more`, it waits for the lanes to fill.
    pub async fn verify(
        &self,
        piece: Piece<Buffer>,
        offset: u64,
        expects_more: bool,
    ) -> Option<Piece<Buffer>> {
        if piece.bytes.len() < PIECE_BYTES {
            let verify = move || piece.is_valid_at(offset).then_some(piece);
            return self.hashing.run(verify).await;
        }

        let (sender, mut outcome) = oneshot::channel();
        let id = self.next_id.fetch_add(1, Relaxed);
        let _queued = Queued {
            queue: &self.queue,
            id,
        };
        let waiting = {
            let mut queue = self.queue.lock().unwrap();
            queue.push(Job {
                id,
                piece,
                outcome: sender,
            });
            queue.len()
        };
        if expects_more
            && !waiting.is_multiple_of(best_lane_count())
            && let Ok(outcome) = tokio::time::timeout(MAX_GATHERING_TIME, &mut outcome).await
        {
            return outcome.expect("every job is answered");
        }

        let queue = self.queue.clone();
        self.hashing
            .run(move || verify_with_others(&queue, id))
            .await;
        outcome.await.expect("every job is answered")
    }
}

/// Verifies a job and the oldest others, unless another job's run has taken it already.
fn verify_with_others(queue: &Mutex<Vec<Job>>, id: u64) {
    let jobs = {
        let mut queue = queue.lock().unwrap();
        let Some(index) = queue.iter().position(|job| job.id == id) else {
            return;
        };
        let mut jobs = vec![queue.remove(index)];
        let others = queue.len().min(best_lane_count() - 1);
        jobs.extend(queue.drain(..others));
        jobs
    };
    let inputs = jobs
        .iter()
        .map(|job| (job.piece.before, &job.piece.bytes[..]));
    let found = Midstate::after_each(inputs);
    for (Job { piece, outcome, .. }, after) in jobs.into_iter().zip(found) {
        let _ = outcome.send((after == piece.after).then_some(piece));
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;
    use crate::buffers::BufferPool;

    #[tokio::test]
    async fn each_of_the_pieces_that_are_hashed_together_gets_its_own_verdict() {
        let verifier = Verifier::new(WorkerPool::start("test", 1).unwrap());
        let pool = Arc::<BufferPool>::default();
        let before = Midstate::from_hex(&[b'7'; 64]).unwrap();
        let is_right = |index: &u8| index % 5 != 2;

        let verify = async |index: u8| {
            let mut content = vec![index; PIECE_BYTES];
            let after = Midstate::after_each([(before, &content[..])])[0];
            content[12_345] ^= u8::from(!is_right(&index));
            let mut bytes = pool.buffer(PIECE_BYTES).unwrap();
            bytes.fill(&content);
            let piece = Piece {
                bytes,
                before,
                after,
            };
            Some(verifier.verify(piece, 0, true).await?.bytes[0])
        };
        let verdicts = join_all((0..19).map(verify)).await;
        assert_eq!(
            verdicts,
            Vec::from_iter((0..19).map(|index| Some(index).filter(is_right)))
        );
    }
}
