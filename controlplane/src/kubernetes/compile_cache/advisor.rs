//! Answers the questions that daemons pass on from pods, and lets one pod at a time upload.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client, Resource, ResourceExt, api::PostParams, runtime::events::EventType};
use modelcache_manifest::{Error, ModelKey, NodeName, Reason, Result, compile_cache, human};
use modelcache_proto::fleet::{
    AdviseRequest, AdviseResponse, Finding, PodRef, UploadGrant, advise_response::Advice as Answer,
};

use super::{
    advice::{self, Advice, SHORT_WAIT},
    key::Located,
    pod::{CompilePod, MAX_FAILURES},
    recorder::Recorder,
    table::{KeyedPod, Stored, Table},
    turns::{Turn, Turns},
};
use crate::{
    authority::CompileCaches,
    engine::Engine,
    kubernetes::{
        api,
        crds::compile_cache::{CompileCache, CompileCacheSpec},
        events,
        names::{LAST_USED, MANAGED_BY, PRODUCT},
    },
};

/// How long the watch may take to show a pod, and the digest of its image. It is shorter than a pod
/// waits for its answer.
const KEY_WAIT: Duration = Duration::from_secs(8);
/// How soon a pod asks again after its CompileCache was created.
const CREATION_WAIT: Duration = Duration::from_secs(1);

pub struct Advisor {
    recorder: Recorder,
    client: Client,
    engine: Arc<Engine>,
    table: Arc<Table>,
    turns: Mutex<Turns>,
}

fn unknown_pod() -> Error {
    let message = "the control plane has not seen this pod on this node; check the API server";
    Error::new(Reason::ControlPlaneUnavailable, message)
}

fn wait(time: Duration) -> Answer {
    Answer::WaitSeconds(time.as_secs() as u32)
}

#[async_trait::async_trait]
impl CompileCaches for Advisor {
    async fn find(&self, node: &NodeName, pod: &PodRef) -> Result<Finding> {
        let uid = pod.uid.clone();
        let changes = self.table.changed_pods.subscribe(move |it| *it == uid);
        let deadline = tokio::time::Instant::now() + KEY_WAIT;
        loop {
            let error = match self.find_now(node, pod) {
                Err(error) if error.reason.is_transient() => error,
                outcome => return outcome,
            };
            let waiting = tokio::time::timeout_at(deadline, changes.next());
            waiting.await.map_err(|_| error)?;
        }
    }

    async fn advise(
        &self,
        node: &NodeName,
        pod: &PodRef,
        request: &AdviseRequest,
    ) -> Result<AdviseResponse> {
        let keyed = self.pod_on(node, pod).ok_or_else(unknown_pod)?;
        let name = keyed.name.as_deref().unwrap_or_default();
        let stored = self.table.caches.get(&pod.namespace, name);
        let stored = stored.map(|cache| Stored::of(cache, &self.engine.models));

        let advice = advice::advise(&keyed, stored.as_ref(), request, Timestamp::now());
        let is_uploading = matches!(advice, Advice::Upload(_)) && request.failure.is_empty();
        let had_turn = !is_uploading && self.turns.lock().unwrap().end(pod);
        let answer = match advice {
            _ if !request.failure.is_empty() => self.give_up(&keyed.pod, &request.failure),
            Advice::Wait(time) => wait(time),
            Advice::AwaitQuiet(time) => Answer::QuietSeconds(time.as_secs() as u32),
            Advice::Upload(bytes) => self.let_upload(node, pod, &keyed, bytes).await?,
            Advice::Clear => self.let_clear(&keyed.pod),
            Advice::GiveUp(cause) => self.give_up(&keyed.pod, cause),
            Advice::Stop(cause) => {
                let archive = stored.and_then(|stored| stored.archive);
                if had_turn && let Some(archive) = archive {
                    let note = format!("its kernels are saved as {name}, {}", human(archive.bytes));
                    self.record(&keyed.pod, EventType::Normal, "CompileCacheSaved", note);
                }
                Answer::Stop(cause.into())
            }
        };
        Ok(AdviseResponse {
            advice: Some(answer),
        })
    }
}

impl Advisor {
    pub fn new(client: Client, engine: Arc<Engine>, table: Arc<Table>) -> Self {
        Self {
            recorder: Recorder::new(client.clone()),
            client,
            engine,
            table,
            turns: Mutex::default(),
        }
    }

    fn pod(&self, pod: &PodRef) -> Option<Arc<KeyedPod>> {
        let keyed = self.table.pods.get(&pod.namespace, &pod.name)?;
        (keyed.pod.metadata.uid.as_ref() == Some(&pod.uid)).then_some(keyed)
    }

    fn pod_on(&self, node: &NodeName, pod: &PodRef) -> Option<Arc<KeyedPod>> {
        self.pod(pod)
            .filter(|keyed| keyed.pod.mounts.node() == Some(node.as_str()))
    }

    fn find_now(&self, node: &NodeName, pod: &PodRef) -> Result<Finding> {
        let keyed = self.pod_on(node, pod).ok_or_else(unknown_pod)?;
        let located = keyed.located.as_ref().map_err(Error::clone)?;
        let caches = self.table.caches.all_in(&pod.namespace).into_iter();
        let caches: Vec<_> = caches
            .map(|cache| Stored::of(cache, &self.engine.models))
            .collect();
        advice::find(&located.key, &caches).ok_or_else(|| {
            let message = "the kubelet has not reported the image's digest; check the node's load";
            Error::new(Reason::ControlPlaneUnavailable, message)
        })
    }

    fn give_up(&self, pod: &CompilePod, cause: &str) -> Answer {
        let note = format!("its kernels are not saved: {cause}");
        self.record(pod, EventType::Warning, "CompileCacheNotSaved", note);
        Answer::Stop(cause.into())
    }

    fn let_clear(&self, pod: &CompilePod) -> Answer {
        let note = format!(
            "the server has failed {MAX_FAILURES} times since its hit, so it starts again with an \
             empty folder"
        );
        self.record(pod, EventType::Warning, "CompileCacheCleared", note);
        Answer::Clear(true)
    }

    async fn let_upload(
        &self,
        node: &NodeName,
        pod: &PodRef,
        keyed: &KeyedPod,
        bytes: u64,
    ) -> Result<Answer> {
        compile_cache::check_size(bytes)?;
        let located = keyed.located.as_ref().map_err(Error::clone)?;
        let name = keyed.name.as_deref().unwrap_or_default();
        let key = ModelKey::of_compile_cache(&pod.namespace, name)?;
        let entry = self.engine.models.get(&key).ok();
        let cache_uid = entry
            .as_ref()
            .map(|entry| entry.snapshot().model.uid.clone());
        if !self.take_turn(&key, pod, cache_uid) {
            return Ok(wait(SHORT_WAIT));
        }

        let Some(entry) = entry else {
            self.create(name, &keyed.pod, located).await?;
            return Ok(wait(CREATION_WAIT));
        };
        if !entry
            .snapshot()
            .placement
            .groups
            .contains_key(&located.group)
        {
            return Ok(wait(CREATION_WAIT));
        }
        let (secret, _) = self.engine.grant_upload(&entry, bytes, Some(node))?;
        Ok(Answer::Upload(UploadGrant {
            namespace: key.namespace.into(),
            name: key.name.into(),
            secret,
        }))
    }

    /// Returns false if another pod has the turn.
    fn take_turn(&self, key: &ModelKey, pod: &PodRef, cache_uid: Option<String>) -> bool {
        let turn = Turn {
            pod: pod.clone(),
            cache_uid,
            asked_at: Instant::now(),
        };
        let is_there = |other: &PodRef| self.pod(other).is_some_and(|it| !it.pod.is_going());
        self.turns.lock().unwrap().take(key, turn, is_there)
    }

    async fn create(&self, name: &str, pod: &CompilePod, located: &Located) -> Result<()> {
        let spec = CompileCacheSpec {
            key: located.key.clone(),
            image: pod.image.clone(),
            node_group: located.group.to_string(),
        };
        let mut cache = CompileCache::new(name, spec);
        let now = format!("{:.0}", Timestamp::now());
        cache.annotations_mut().insert(LAST_USED.into(), now);
        cache.labels_mut().insert(MANAGED_BY.into(), PRODUCT.into());

        let namespace = pod.namespace().unwrap_or_default();
        let caches = Api::<CompileCache>::namespaced(self.client.clone(), &namespace);
        match api::with_timeout(caches.create(&PostParams::default(), &cache)).await {
            Err(error) if api::status_code(&error) != Some(409) => {
                Err(api::describe("create the CompileCache", &error))
            }
            _ => Ok(()),
        }
    }

    fn record(&self, pod: &CompilePod, type_: EventType, reason: &str, note: String) {
        let event = events::event(type_, reason, &note);
        self.recorder.record(pod.object_ref(&()), event, || ());
    }
}
