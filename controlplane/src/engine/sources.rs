//! Decides what a model's source resolves to: what its origin lists, or what was uploaded for it.

use std::sync::Arc;

use futures::{StreamExt, stream};
use modelcache_manifest::{
    Error, Match, Offer, Origin, Original, Pin, Reason, Request, Result, Revision, Seal, Source,
};
use modelcache_origin::{Origins, Resolved};
use modelcache_proto::fleet::{ModelRef, TakeUp, errand::Task, finish_errand_request::Outcome};

use super::{
    admin_ops::AdminOps, entry::ModelEntry, manifests::Manifests, models::Models, nodes::Nodes,
    uploads::Accepted,
};
use crate::{
    model::Model,
    policy::{
        member::Member,
        rollout::{self, Resolution},
        uploads, verdicts,
    },
    storage::Storage,
};

const NODES_ASKED_AT_ONCE: usize = 16;

pub struct Sources {
    pub storage: Arc<dyn Storage>,
    pub origins: Origins,
    pub manifests: Arc<Manifests>,
    pub models: Arc<Models>,
    pub nodes: Arc<Nodes>,
    pub admin_ops: Arc<AdminOps>,
}

impl Sources {
    /// Resolves the model's source, and stores the pin. A writer's pin is new each time, and empty.
    /// A remembered revision that the spec names needs no origin.
    pub(super) async fn resolve(&self, entry: &ModelEntry, model: &Model) -> Result<Resolution> {
        let request = model.spec.request()?;
        model.spec.wanted_version()?;
        if let Some(resolution) =
            rollout::resolve_from_history(model, &entry.snapshot().status.rollout)
        {
            self.approve_again(entry, &resolution.revision).await?;
            return Ok(resolution);
        }
        for policy in verdicts::enforced(&entry.inputs().placement) {
            policy.judge_source(&request.source.to_string())?;
        }

        if let Some(name) = &model.spec.writer {
            let origin = Origin::Writer {
                name: name.parse()?,
                id: format!("{:032x}", fastrand::u128(..)),
            };
            let resolved = Resolved {
                request,
                pin: Pin::new(origin, Vec::new())?,
                warnings: Vec::new(),
            };
            return self.store_listing(entry, model, resolved).await;
        }

        // An upload answers for its source, unless a refresh asks for what the source has now.
        let prefers_upload = model.refresh.is_empty() || matches!(request.source, Source::Push(_));
        if prefers_upload && let Some(found) = self.find_upload(entry, model, &request).await? {
            return Ok(found);
        }

        match &request.source {
            Source::Push(_) => Err(not_pushed(model)),
            Source::Volume(volume) => Err(self.storage.read_volume(model, volume).await),
            _ => match self.ask_origin(model, &request).await {
                Ok(resolved) => self.store_listing(entry, model, resolved).await,
                Err(error) => self.without_origin(entry, model, &request, error).await,
            },
        }
    }

    async fn store_listing(
        &self,
        entry: &ModelEntry,
        model: &Model,
        resolved: Resolved,
    ) -> Result<Resolution> {
        let source = resolved.request.source.to_string();
        let (pin, approval) = self.approve(entry, &source, resolved.pin).await?;
        let resolved = Resolved { pin, ..resolved };
        let mut resolution = self
            .manifests
            .store_resolved(entry, model, resolved)
            .await?;
        resolution.revision = resolution.revision.approved(&approval);
        Ok(resolution)
    }

    /// Fails unless the offer fits the model and its policies.
    pub(super) async fn accept(&self, entry: &ModelEntry, offer: &Offer) -> Result<Accepted> {
        let Accepted { request, pin } = entry.snapshot().accept(offer)?;
        // A daemon states the contents itself, and passes on none from its caller.
        let contents = offer.evidence.contents.clone();
        let contents = contents.filter(|_| pin.has_hidden_contents());
        let pin = pin.with_contents(contents);
        let (pin, _) = self
            .approve(entry, &request.source.to_string(), pin)
            .await?;
        Ok(Accepted { request, pin })
    }

    /// Falls back to an import, or to a carried cache folder. `error` is the origin's.
    async fn without_origin(
        &self,
        entry: &ModelEntry,
        model: &Model,
        request: &Request,
        error: Error,
    ) -> Result<Resolution> {
        if let Some(found) = self.find_upload(entry, model, request).await? {
            return Ok(found);
        }
        if error.reason != Reason::OriginUnavailable || !request.source.names_a_commit() {
            return Err(error);
        }

        self.take_up_from_nodes(entry, request).await?.ok_or(error)
    }

    async fn ask_origin(&self, model: &Model, request: &Request) -> Result<Resolved> {
        self.origins
            .resolve(request, &self.storage.credentials(model).await?)
            .await
    }

    /// Finds the model's own last upload, or else an import of its source in its namespace.
    async fn find_upload(
        &self,
        entry: &ModelEntry,
        model: &Model,
        request: &Request,
    ) -> Result<Option<Resolution>> {
        if let Some(revision) = last_upload(entry, request) {
            rollout::check_version(model, &entry.snapshot().status.rollout, &revision)?;
            let revision = Revision {
                identity: request.identity(),
                ..revision
            };
            self.approve_again(entry, &revision).await?;
            return Ok(Some(Resolution::new(model, revision, Vec::new())));
        }
        if !uploads::may_take_an_import(model, request, &entry.snapshot().status.rollout) {
            return Ok(None);
        }

        let scope = entry.snapshot().upload_scope();
        for other in self.models.entries_in(&model.key.namespace) {
            if let Some(revision) = last_upload(&other, request)
                && other.snapshot().upload_scope() == scope
                && uploads::check_would_serve(model, &revision).is_ok()
            {
                match self.offer_of(&other, &revision).await {
                    Ok(offer) => return self.store(entry, &offer).await.map(Some),
                    Err(error) if error.reason == Reason::ManifestLost => {}
                    Err(error) => return Err(error),
                }
            }
        }

        Ok(None)
    }

    async fn offer_of(&self, entry: &ModelEntry, revision: &Revision) -> Result<Offer> {
        let pin = self.manifests.read_pin(entry, revision.pin).await?;
        let seal: Seal = self.manifests.read_seal(entry, revision.pin).await?;
        Ok(Offer {
            seal,
            original: Some(Original::new(revision, pin.archives().cloned())),
            evidence: pin.evidence().clone(),
        })
    }

    pub(super) async fn store(&self, entry: &ModelEntry, offer: &Offer) -> Result<Resolution> {
        let accepted = self.accept(entry, offer).await?;
        self.manifests
            .store_upload(entry, &entry.snapshot(), offer, accepted)
            .await
    }

    /// Asks the model's nodes whether their cache folders hold the commit. The first that does has
    /// published it when it answers.
    async fn take_up_from_nodes(
        &self,
        entry: &ModelEntry,
        request: &Request,
    ) -> Result<Option<Resolution>> {
        if !self.storage.trusts_cache_folders() {
            return Ok(None);
        }

        let snapshot = entry.snapshot();
        let key = &snapshot.model.key;
        let task = Task::TakeUp(TakeUp {
            model: Some(ModelRef {
                namespace: key.namespace.to_string(),
                name: key.name.to_string(),
            }),
            identity: Some((&request.identity()).into()),
            scope: snapshot.upload_scope().0.to_string(),
        });
        let members = self.nodes.members(key, &snapshot.placement).into_iter();
        let ask = |member: Member| {
            let task = task.clone();
            async move { self.admin_ops.run(&member.name, task).await }
        };

        let mut answers = stream::iter(members)
            .map(ask)
            .buffer_unordered(NODES_ASKED_AT_ONCE)
            .boxed();
        let mut outcome = Ok(None);
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(Outcome::Manifest(content)) => {
                    if let Ok(offer) = serde_json::from_slice(&content) {
                        return self.store(entry, &offer).await.map(Some);
                    }
                }
                Err(error) if error.reason == Reason::NoSpace => outcome = Err(error),
                _ => {}
            }
        }

        outcome
    }
}

/// The model's last upload, if that is of what the request asks for.
fn last_upload(entry: &ModelEntry, request: &Request) -> Option<Revision> {
    let snapshot = entry.snapshot();
    let rollout = &snapshot.status.rollout;
    let revision = rollout.revision(rollout.last_upload?)?;
    let is_match = request.matches(&revision.identity, revision.commit.as_deref()) == Match::Exact;
    is_match.then(|| revision.clone())
}

fn not_pushed(model: &Model) -> Error {
    let key = &model.key;
    let message = format!(
        "nothing has been pushed yet; run `modelcache push DIR --name {} --namespace {}`",
        key.name, key.namespace
    );
    Error::new(Reason::AwaitingUpload, message)
}
