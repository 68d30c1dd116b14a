//! The Secrets of models that need their writer. Secrets are not watched, so these are read again every few seconds.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use modelcache_manifest::{Error, Reason, Result};

use super::api;
use crate::{engine::Engine, model::Model};

const READ_EVERY: Duration = Duration::from_secs(3);

pub struct WriterSecrets {
    client: Client,
    own_namespace: String,
    /// By namespace and name, which is `None` for a model that has no Secret.
    known: HashMap<(String, Option<String>), (Instant, Result<Secret>)>,
}

impl WriterSecrets {
    pub fn new(client: Client, own_namespace: String) -> Self {
        Self {
            client,
            own_namespace,
            known: HashMap::new(),
        }
    }

    fn place(&self, model: &Model) -> (String, Option<String>) {
        let namespace = if model.key.is_of_cluster() {
            &self.own_namespace
        } else {
            model.key.namespace.as_str()
        };
        (namespace.into(), model.spec.secret.clone())
    }

    pub fn of(&self, model: &Model) -> Option<&Result<Secret>> {
        self.known.get(&self.place(model)).map(|(_, secret)| secret)
    }

    pub async fn refresh(&mut self, engine: &Engine) {
        let mut earlier = std::mem::take(&mut self.known);
        for shown in engine
            .models()
            .iter()
            .filter(|it| it.model.spec.writer.is_some())
        {
            let place = self.place(&shown.model);
            let is_done = shown.assignment.writing.is_none()
                && shown.status.ready_nodes == shown.status.desired_nodes;
            if is_done || self.known.contains_key(&place) {
                continue;
            }
            let known = match earlier.remove(&place) {
                Some(recent) if recent.0.elapsed() < READ_EVERY => Some(recent),
                // A failure that passes must not call off a run.
                old => match self.read(&place).await {
                    Err(error) if error.reason.is_transient() => old,
                    read => Some((Instant::now(), read)),
                },
            };
            self.known.extend(known.map(|known| (place, known)));
        }
    }

    async fn read(&self, (namespace, name): &(String, Option<String>)) -> Result<Secret> {
        let Some(name) = name else {
            return Ok(Secret::default());
        };
        let found = api::call(
            "read the Secret",
            Api::namespaced(self.client.clone(), namespace).get_opt(name),
        )
        .await?;
        let message =
            format!("there is no Secret {namespace}/{name}; create it, or mend secretRef");
        found.ok_or_else(|| Error::new(Reason::SecretUnusable, message))
    }
}
