//! Gathers what a model's policies need to know of a revision, and judges it.
//!
//! A new revision must pass the enforced policies before its pin is stored. What is gathered is
//! stored in the pin, so that a later policy needs neither the origin nor a node.

use std::time::Duration;

use modelcache_manifest::{
    Approval, Contents, Error, Evidence, Pin, PinId, Policy, Reason, Result, Revision, Seal, Source,
};
use modelcache_origin::{Review, Signatures, chosen_endpoint};
use modelcache_proto::fleet::{RevisionRef, errand::Task, finish_errand_request::Outcome};

use super::{entry::ModelEntry, sources::Sources};
use crate::{
    clock::unix_time,
    model::{Finding, Model, Verdict},
    policy::{placement::Placement, verdicts},
};

const NODES_ASKED: usize = 3;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Judged {
    pub verdict: Verdict,
    /// Whether the origin or a node may give more evidence later.
    pub is_worth_repeating: bool,
}

/// Whether the policy fails for want of a signature that may yet come.
fn may_be_signed_later(error: &Error) -> bool {
    !matches!(error.reason, Reason::SourceNotAllowed | Reason::FileDenied)
}

fn unchecked(policy: &Policy, cause: &Error) -> Error {
    let message = format!("not checked against the policy {}: {cause}", policy.name);
    Error::new(Reason::PolicyUnchecked, message)
}

fn no_contents() -> Error {
    let message = "no node says which files it has; make it the model's revision, and check that \
                   the daemons run this release";
    Error::new(Reason::ManifestLost, message)
}

impl Sources {
    /// Each of the policies must hold, even if it only warns.
    fn review(&self, model: &Model, source: &str, pin: &Pin, policies: Vec<Policy>) -> Review {
        let is_import = pin.is_uploaded()
            && !source
                .parse()
                .is_ok_and(|it: Source| it.is_sent_by_a_caller());
        let address = match pin.writer() {
            Some(writer) => Some(format!("writer://{writer}")),
            None if is_import => Some(format!("import://{}", model.key.name)),
            None => {
                let defaults = self.storage.default_credentials();
                defaults.and_then(|defaults| chosen_endpoint(pin, &defaults))
            }
        };
        Review {
            required: policies,
            advisory: Vec::new(),
            source: source.into(),
            address,
        }
    }

    fn enforced_review(&self, entry: &ModelEntry, source: &str, pin: &Pin) -> Review {
        let inputs = entry.inputs();
        let policies = verdicts::enforced(&inputs.placement).cloned().collect();
        self.review(&inputs.model, source, pin, policies)
    }

    /// Fails if an enforced policy refuses a newly listed or offered revision. Otherwise it returns
    /// the pin with the signatures and the signed digests.
    pub(super) async fn approve(
        &self,
        entry: &ModelEntry,
        source: &str,
        pin: Pin,
    ) -> Result<(Pin, Approval)> {
        let review = self.enforced_review(entry, source, &pin);
        let mut found = pin.evidence().clone();
        if review.required.is_empty() {
            return Ok((
                pin.with_evidence(found.seen_at(unix_time())),
                Approval::default(),
            ));
        }
        let model = entry.inputs().model;
        let credentials = if pin.is_uploaded() || pin.is_from_writer() {
            Default::default()
        } else {
            self.storage.credentials(&model).await?
        };
        if review.signatures() == Signatures::Read {
            found = self
                .origins
                .signatures(&pin, &credentials)
                .await?
                .after(&found);
        }
        let earlier = self.manifests.stored_evidence(entry, pin.id()).await?;
        let pin = pin.with_evidence(found.after(&earlier).seen_at(unix_time()));
        self.origins.approve(&review, pin, &credentials).await
    }

    /// Fails if an enforced policy refuses a revision that the model remembers.
    pub(super) async fn approve_again(
        &self,
        entry: &ModelEntry,
        revision: &Revision,
    ) -> Result<()> {
        let placement = entry.inputs().placement;
        if verdicts::enforced(&placement).next().is_none() {
            return Ok(());
        }
        let Judged { verdict, .. } = self.judge(entry, revision, true, &placement).await?;
        let prohibition = verdict.prohibitions().next();
        prohibition.map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    pub(super) async fn approve_contents(
        &self,
        entry: &ModelEntry,
        pin: PinId,
        contents: Contents,
    ) -> Result<()> {
        let snapshot = entry.snapshot();
        let revision = snapshot.status.rollout.revision(pin);
        let revision = revision.ok_or_else(Error::stopped)?;
        let stored = self.manifests.read_pin(entry, pin).await?;
        // The node's own files are judged, whatever another node has reported.
        let found = Evidence::from(contents).seen_at(unix_time());
        let own = stored
            .clone()
            .with_evidence(found.clone())
            .with_contents(found.contents.clone());
        let seal = match entry.committed_seal(pin) {
            Some(_) => Some(self.manifests.read_seal(entry, pin).await?),
            None => None,
        };
        let review = self.enforced_review(entry, &revision.identity.source, &own);
        let outcome = review.judge(&own, seal.as_ref()).await.map(drop);

        // A writer may give other files in its next run, until the revision is sealed.
        if seal.is_some() {
            self.manifests.add_evidence(entry, pin, found).await?;
            if stored.evidence().contents.is_none() {
                entry.judge_again(pin);
            }
        }
        outcome
    }

    /// Judges a stored revision by all of the model's policies. What cannot be checked counts as a
    /// violation.
    pub(super) async fn judge(
        &self,
        entry: &ModelEntry,
        revision: &Revision,
        is_live: bool,
        placement: &Placement,
    ) -> Result<Judged> {
        let policies = Vec::from_iter(verdicts::policies(placement).cloned());
        let mut judged = Judged {
            verdict: Verdict {
                findings: Vec::new(),
                is_provisional: false,
            },
            is_worth_repeating: false,
        };
        let mut case = match Case::open(self, entry, revision, placement).await {
            Err(error) if error.reason != Reason::ManifestLost => return Err(error),
            case => case,
        };
        for policy in &policies {
            let outcome = match &mut case {
                Ok(case) => case.judge(policy).await?,
                Err(lost) => Err(unchecked(policy, lost)),
            };
            // Nodes keep a replaced revision without reporting it, and a pod could mount it there.
            let outcome = match outcome {
                Ok(approval) if approval.is_provisional && !is_live && revision.seal.is_some() => {
                    Err(unchecked(policy, &no_contents()))
                }
                outcome => outcome,
            };
            judged.verdict.is_provisional |= outcome.as_ref().is_ok_and(|it| it.is_provisional);
            judged.is_worth_repeating |= outcome.as_ref().is_err_and(|error| {
                let can_change = case
                    .as_ref()
                    .is_ok_and(|it| it.pin.may_gain_signatures() || it.nodes_may_know_more());
                error.reason == Reason::PolicyUnchecked
                    || (can_change && may_be_signed_later(error))
            });
            judged.verdict.findings.push(Finding {
                policy: policy.name.clone(),
                inputs: verdicts::inputs(policy, revision, is_live),
                is_enforced: !policy.only_warns,
                signer: outcome
                    .as_ref()
                    .ok()
                    .and_then(|it| it.signers.first().cloned()),
                violation: outcome.err(),
            });
        }
        Ok(judged)
    }
}

/// One stored revision, while it is judged. The origin and the nodes are each asked at most once.
struct Case<'a> {
    sources: &'a Sources,
    entry: &'a ModelEntry,
    model: Model,
    revision: &'a Revision,
    placement: &'a Placement,
    pin: Pin,
    seal: Option<Seal>,
    from_origin: Option<Result<()>>,
    from_nodes: Option<Result<()>>,
}

impl<'a> Case<'a> {
    async fn open(
        sources: &'a Sources,
        entry: &'a ModelEntry,
        revision: &'a Revision,
        placement: &'a Placement,
    ) -> Result<Self> {
        let manifests = &sources.manifests;
        let seal = match revision.seal {
            Some(_) => Some(manifests.read_seal(entry, revision.pin).await?),
            None => None,
        };
        Ok(Self {
            sources,
            entry,
            model: entry.inputs().model,
            revision,
            placement,
            pin: manifests.read_pin(entry, revision.pin).await?,
            seal,
            from_origin: None,
            from_nodes: None,
        })
    }

    /// The outer error is one of the storage, and says nothing about the revision.
    async fn judge(&mut self, policy: &Policy) -> Result<Result<Approval>> {
        let is_settled = |outcome: &Result<Approval>| match outcome {
            Ok(approval) => !approval.is_provisional,
            Err(error) => !may_be_signed_later(error),
        };
        let mut outcome = self.judge_as_it_is(policy).await;
        let mut failure = None;
        if !is_settled(&outcome) && policy.signers.is_some() {
            if self.from_origin.is_none() {
                let found = self.ask_origin().await;
                self.from_origin = Some(self.keep(found).await?);
            }
            failure = self.from_origin.clone().and_then(Result::err);
            outcome = self.judge_as_it_is(policy).await;
        }
        if !is_settled(&outcome) && self.nodes_may_know_more() {
            if self.from_nodes.is_none() {
                let found = self.ask_nodes().await;
                self.from_nodes = Some(self.keep(found).await?);
            }
            failure = failure.or(self.from_nodes.clone().and_then(Result::err));
            outcome = self.judge_as_it_is(policy).await;
        }

        let lacks_evidence = match &outcome {
            Ok(approval) => {
                approval.is_provisional && self.from_nodes.as_ref().is_some_and(Result::is_err)
            }
            Err(error) => error.reason == Reason::SignatureMissing,
        };
        Ok(match failure {
            Some(cause) if lacks_evidence => Err(unchecked(policy, &cause)),
            _ => outcome,
        })
    }

    async fn judge_as_it_is(&self, policy: &Policy) -> Result<Approval> {
        let source = &self.revision.identity.source;
        let review = self
            .sources
            .review(&self.model, source, &self.pin, vec![policy.clone()]);
        review.judge(&self.pin, self.seal.as_ref()).await
    }

    /// Stores what was found. The inner error is that of `found`.
    async fn keep(&mut self, found: Result<Evidence>) -> Result<Result<()>> {
        let found = match found {
            Ok(found) => found,
            Err(error) => return Ok(Err(error)),
        };
        let manifests = &self.sources.manifests;
        self.pin = manifests
            .add_evidence(self.entry, self.revision.pin, found)
            .await?;
        Ok(Ok(()))
    }

    async fn ask_origin(&self) -> Result<Evidence> {
        if self.pin.is_uploaded() || self.pin.is_from_writer() {
            return Ok(Evidence::default());
        }
        let credentials = self.sources.storage.credentials(&self.model).await?;
        let reading = self.sources.origins.signatures(&self.pin, &credentials);
        let outcome = tokio::time::timeout(ANSWER_TIMEOUT, reading).await;
        outcome.unwrap_or_else(|_| {
            let message = "its origin is too slow to give its signature; check that";
            Err(Error::new(Reason::OriginUnavailable, message))
        })
    }

    /// An earlier release did not send the signature of an upload apart from its files.
    fn nodes_may_know_more(&self) -> bool {
        let evidence = self.pin.evidence();
        let lacks_contents = self.pin.has_hidden_contents() && evidence.contents.is_none();
        lacks_contents || (self.pin.has_signature_file() && evidence.is_empty())
    }

    /// It finds nothing while no node has the revision.
    async fn ask_nodes(&self) -> Result<Evidence> {
        let Sources {
            nodes, admin_ops, ..
        } = self.sources;
        let key = &self.model.key;
        let mut holders = nodes.members(key, self.placement);
        holders.retain(|member| member.has(self.revision.pin));
        fastrand::shuffle(&mut holders);
        holders.sort_by_key(|member| !member.is_connected);
        if holders.is_empty() {
            return Ok(Evidence::default());
        }

        for holder in holders.iter().take(NODES_ASKED) {
            let task = Task::SendContents(RevisionRef::new(key, self.revision.pin));
            let answer = tokio::time::timeout(ANSWER_TIMEOUT, admin_ops.run(&holder.name, task));
            if let Ok(Ok(Outcome::Manifest(content))) = answer.await
                && let Ok(contents) = serde_json::from_slice::<Contents>(&content)
            {
                let mut found = Evidence::from(contents);
                found.contents.take_if(|_| !self.pin.has_hidden_contents());
                return Ok(found);
            }
        }
        Err(no_contents())
    }
}
