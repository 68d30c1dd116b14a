//! A fixed pool of threads that work on pieces.
//!
//! A job handles one piece, and never waits for a download or for another job. So any number of
//! files can share a few threads, and none can starve the runtime's own pool for blocking calls. A
//! job does wait for the disk. The write of a file of unknown size also waits for an eviction,
//! since it reserves space.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
    mpsc,
};

use modelcache_manifest::{Error, Reason, Result};
use tokio::sync::{mpsc::UnboundedReceiver, oneshot};
use tracing::Span;

type Job = Box<dyn FnOnce() + Send>;

/// Clones share the threads, which end when the last clone is dropped.
#[derive(Clone)]
pub struct WorkerPool {
    jobs: mpsc::Sender<Job>,
    /// How many jobs wait for a thread.
    backlog: Arc<AtomicUsize>,
}

impl WorkerPool {
    pub fn start(name: &str, threads: usize) -> Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..threads {
            let queue = queue.clone();
            let spawned = std::thread::Builder::new()
                .name(name.into())
                .spawn(move || work(&queue));
            spawned.map_err(|error| {
                let message =
                    format!("cannot start a thread: {error}; check this process's limits");
                Error::new(Reason::Internal, message)
            })?;
        }
        Ok(Self {
            jobs,
            backlog: Arc::default(),
        })
    }

    /// Runs one job. Jobs start in the order of their arrival.
    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, result) = oneshot::channel();
        let span = Span::current();
        let backlog = self.backlog.clone();
        backlog.fetch_add(1, Relaxed);
        let queued = self.jobs.send(Box::new(move || {
            backlog.fetch_sub(1, Relaxed);
            let _ = sender.send(span.in_scope(job));
        }));
        queued.expect("the pool's threads outlive it");
        result.await.expect("a job panicked")
    }

    /// Calls `step` for each item of the queue, one at a time and in order. It ends when the queue
    /// does, or at the first failure, and returns the state.
    pub async fn run_in_order<Item, State, Step>(
        self,
        mut queue: UnboundedReceiver<Item>,
        mut state: State,
        mut step: Step,
    ) -> Result<State>
    where
        Item: Send + 'static,
        State: Send + 'static,
        Step: FnMut(&mut State, Item) -> Result<()> + Send + 'static,
    {
        while let Some(first) = queue.recv().await {
            let backlog = self.backlog.clone();
            let job = self.run(move || {
                step(&mut state, first)?;
                // Keeping the thread saves a round trip through the runtime for each item.
                while backlog.load(Relaxed) == 0
                    && let Ok(next) = queue.try_recv()
                {
                    step(&mut state, next)?;
                }
                Ok::<_, Error>((queue, state, step))
            });
            (queue, state, step) = job.await?;
        }
        Ok(state)
    }
}

fn work(queue: &Mutex<mpsc::Receiver<Job>>) {
    loop {
        let next = queue.lock().unwrap().recv();
        let Ok(job) = next else { return };
        job();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    #[tokio::test]
    async fn many_queues_share_the_threads_and_each_keeps_its_order() {
        let pool = WorkerPool::start("test", 2).unwrap();
        let mut senders = Vec::new();
        let mut tasks = Vec::new();
        for _ in 0..600 {
            let (sender, queue) = unbounded_channel();
            senders.push(sender);
            tasks.push(tokio::spawn(pool.clone().run_in_order(
                queue,
                Vec::new(),
                |seen, item| {
                    seen.push((item, std::thread::current().id()));
                    Ok(())
                },
            )));
        }
        for item in 0..5 {
            for sender in &senders {
                sender.send(item).unwrap();
            }
            tokio::task::yield_now().await;
        }
        // Every queue is still open, and none holds a thread while it is empty.
        assert_eq!(pool.run(|| 7).await, 7);
        drop(senders);

        let mut threads = HashSet::new();
        for task in tasks {
            let (items, used): (Vec<_>, Vec<_>) = task.await.unwrap().unwrap().into_iter().unzip();
            assert_eq!(items, [0, 1, 2, 3, 4]);
            threads.extend(used);
        }
        assert!(threads.len() <= 2, "{threads:?}");
    }
}
