//! What the engine needs to know of a model's writer, and the objects of one run.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    ByteString,
    api::{
        batch::v1::Job,
        core::v1::{PersistentVolumeClaim, Secret},
    },
};
use kube::{
    Resource, ResourceExt,
    api::ApiResource,
    core::{Selector, SelectorExt},
};
use modelcache_manifest::{Amount, Digest, Error, Reason, Result, WRITER_FOLDER};
use serde_json::{Value, json};

use super::{
    Change, Step, Target, World, daemon, drift, job_state, jobs,
    objects::{Blueprint, SECRETS, metadata, root_of},
};
use crate::{
    decide::writing::{Job as JobState, Writer},
    kubernetes::{
        names::{self, MODEL},
        resources::{
            Scalar,
            writer::{CacheWriter, CacheWriterSpec},
        },
        watches::{label, named},
    },
    model::{Model, Run, Stage},
};

pub const COMPONENT: &str = "writer";
const KEYS_FOLDER: &str = "/var/run/secrets/modelcache";
/// No tenant's key can take its place, since it is added last.
const BUNDLE_KEY: &str = "modelcache.ca-bundle.crt";
const BUNDLE_FILE: &str = "extra-cas.crt";

/// We may not list Secrets, so a run's claim stands for the copy of its keys, which has the same name.
pub fn delete_keys(claim: &PersistentVolumeClaim) -> Option<Step> {
    let step =
        Step::collect(claim).filter(|_| label(claim, names::COMPONENT) == Some(COMPONENT))?;
    let target = Target {
        resource: ApiResource::erase::<Secret>(&()),
        ..step.target
    };
    Some(Step {
        target,
        change: Change::Delete {
            uid: None,
            is_forced: false,
        },
        ..step
    })
}

/// A model that names a writer.
pub struct Case<'a> {
    pub model: &'a Model,
    pub run: Option<&'a Run>,
    /// `None` while it has not been read, and empty for a model that names none.
    pub secret: Option<&'a Result<Secret>>,
}

impl Case<'_> {
    fn writer<'a>(&self, world: &World<'a>) -> Result<&'a CacheWriter> {
        let name = self.model.spec.writer.as_deref().unwrap_or_default();
        let namespace = &self.model.key.namespace;
        let unknown = || {
            Error::new(
                Reason::UnknownWriter,
                format!("there is no CacheWriter {name}; an admin can create it"),
            )
        };
        let writer = named(&world.cluster.writers, name).ok_or_else(unknown)?;
        let selector =
            Selector::try_from(writer.spec.allowed_namespaces.clone()).map_err(|error| {
                Error::invalid(format!(
                    "the writer's allowedNamespaces: {error}; an admin can mend it"
                ))
            })?;
        let own = named(&world.cluster.namespaces, namespace.as_str());
        if !self.model.key.is_of_cluster() && !own.is_some_and(|it| selector.matches(it.labels())) {
            let message = format!(
                "the writer {name} is not open to namespace {namespace}; an admin can change its allowedNamespaces"
            );
            return Err(Error::new(Reason::NamespaceNotAllowed, message));
        }
        if self.model.spec.service_account.is_some() {
            return Err(Error::invalid(
                "a writer runs as its own ServiceAccount; drop serviceAccountName",
            ));
        }
        if writer.spec.container.image.is_none() {
            self.model
                .spec
                .source
                .parse::<modelcache_manifest::Source>()?;
        }
        Ok(writer)
    }

    fn keys(&self, writer: &CacheWriterSpec) -> BTreeMap<String, ByteString> {
        let data = self
            .secret
            .and_then(|secret| secret.as_ref().ok()?.data.as_ref())
            .into_iter()
            .flatten();
        data.filter(|(key, _)| writer.secret_keys.contains(key))
            .map(|(key, it)| (key.clone(), it.clone()))
            .collect()
    }

    /// `refusal` is why the API server has turned down one of [`Self::steps`].
    pub fn facts(&self, refusal: Option<&Error>, world: &World) -> Writer {
        let writer = self.writer(world);
        let usual = CacheWriterSpec::default();
        let spec = writer.as_ref().map_or(&usual, |it| &it.spec);
        let most_bytes = Scalar::text(&spec.max_size).map(|text| match text.parse() {
            Ok(Amount::Bytes(bytes)) => Ok(bytes),
            _ => Err(Error::invalid(
                "the writer's maxSize is no size; an admin can write it like 200Gi",
            )),
        });
        let most_bytes = most_bytes.transpose();
        let secret = self.secret.map(Result::as_ref).transpose();
        let version = secret
            .ok()
            .flatten()
            .and_then(ResourceExt::resource_version)
            .unwrap_or_default();
        let start_deadline = Duration::from_secs(
            spec.start_deadline_seconds
                .unwrap_or(600)
                .unsigned_abs()
                .into(),
        );
        let groups = self
            .model
            .spec
            .node_groups
            .iter()
            .map(|name| named(&world.cluster.groups, name)?.metadata.generation);
        let terms = json!([
            spec,
            self.model.generation,
            version,
            groups.collect::<Vec<_>>()
        ])
        .to_string();
        let terms = self.secret.map(|_| Digest::of(terms));
        let job = |run: &Run| match named(&world.cluster.jobs, run.id.as_str()) {
            Some(job) => {
                let mut values: Vec<String> = self
                    .keys(spec)
                    .values()
                    .map(|it| String::from_utf8_lossy(&it.0).into())
                    .collect();
                values.extend(
                    self.model
                        .spec
                        .source
                        .split_once('?')
                        .map(|(_, query)| query.into()),
                );
                Some(job_state::state(
                    job,
                    start_deadline,
                    (terms == Some(run.terms)).then_some(&values[..]),
                    world,
                ))
            }
            None => {
                refusal.map(|it| JobState::Refused(Error::new(Reason::WriterRefused, &it.message)))
            }
        };
        let cordoned = world.cluster.nodes.iter().filter(|it| {
            it.spec
                .as_ref()
                .is_some_and(|it| it.unschedulable == Some(true))
        });
        let flaws = [
            writer.as_ref().err(),
            most_bytes.as_ref().err(),
            secret.err(),
        ];
        Writer {
            obstacle: flaws
                .into_iter()
                .flatten()
                .next()
                .cloned()
                .or_else(|| world.lack_of_init_namespace()),
            terms,
            attempts: spec.attempts.unwrap_or(3).unsigned_abs(),
            most_bytes: most_bytes.clone().ok().flatten(),
            cordoned: cordoned
                .filter_map(|node| node.name_any().parse().ok())
                .collect(),
            job: self.run.and_then(|run| Some((run.id.clone(), job(run)?))),
        }
    }

    /// The run, for as long as its objects are needed.
    pub fn active_run(&self) -> Option<&Run> {
        self.run
            .filter(|run| matches!(run.stage, Stage::Opened | Stage::Started))
    }

    /// To be taken in turn: no Secret is watched, so only the Job shows that its keys were written.
    pub fn steps(&self, world: &World) -> Option<Vec<Step>> {
        let run = self.run.filter(|it| {
            it.stage == Stage::Opened && named(&world.cluster.jobs, it.id.as_str()).is_none()
        })?;
        let writer = self.writer(world).ok()?;
        let group = world.fleet.seats.get(run.node.as_str())?.group;
        self.secret?.as_ref().ok()?;
        let daemon = daemon::settings(&group.spec, &world.settings.daemon).ok()?;
        let blueprint = Blueprint {
            group,
            daemon,
            settings: world.settings,
        };
        let id = run.id.as_str();
        let mut metadata = metadata(group, COMPONENT, Some(&world.settings.init_namespace), id);
        metadata["annotations"][MODEL] = json!(self.model.key.to_string());

        let path = format!("{}/writing/{id}", root_of(group, world.cluster));
        let mut steps = Vec::new();
        let is_bound = jobs::provide(
            &jobs::storage(group, COMPONENT, id.into(), path, world),
            world,
            &mut steps,
        );
        let keys = self.keys(&writer.spec);
        let mut data = keys.clone();
        data.extend(
            world
                .settings
                .ca_bundle
                .clone()
                .map(|bundle| (BUNDLE_KEY.into(), ByteString(bundle))),
        );
        if let Some(claim) = named(&world.cluster.job_claims, id).filter(|_| is_bound) {
            if !data.is_empty() {
                let mut secret = json!({ "metadata": metadata, "data": data });
                // However the claim goes, Kubernetes then removes the keys.
                secret["metadata"]["ownerReferences"] = json!([claim.owner_ref(&())]);
                steps.extend(drift::apply::<Secret>(secret, None));
            }
            let spec = json!({
                "backoffLimit": 0,
                "activeDeadlineSeconds": writer.spec.active_deadline_seconds.unwrap_or(6 * 3600),
                "template": self.pod(&writer.spec, run, &keys, &blueprint),
            });
            steps.extend(drift::apply::<Job>(
                json!({ "metadata": metadata, "spec": spec }),
                None,
            ));
        }
        Some(steps)
    }

    fn pod(
        &self,
        writer: &CacheWriterSpec,
        run: &Run,
        keys: &BTreeMap<String, ByteString>,
        blueprint: &Blueprint,
    ) -> Value {
        let mut container = self.container(writer, run, keys, blueprint);
        let mut mounts = vec![
            json!({ "name": "staging", "mountPath": WRITER_FOLDER }),
            json!({ "name": "tmp", "mountPath": "/tmp" }),
        ];
        let mut volumes = vec![
            json!({ "name": "staging", "persistentVolumeClaim": { "claimName": run.id } }),
            json!({ "name": "tmp", "emptyDir": {} }),
        ];
        let of_tenant: Vec<_> = keys
            .keys()
            .map(|key| json!({ "key": key, "path": key }))
            .collect();
        let of_chart = blueprint
            .settings
            .ca_bundle
            .iter()
            .map(|_| json!({ "key": BUNDLE_KEY, "path": BUNDLE_FILE }));
        for (name, path, items) in [
            ("keys", KEYS_FOLDER, of_tenant),
            ("trust", SECRETS, of_chart.collect()),
        ] {
            if !items.is_empty() {
                mounts.push(json!({ "name": name, "mountPath": path, "readOnly": true }));
                volumes.push(
                    json!({ "name": name, "secret": { "secretName": run.id, "items": items } }),
                );
            }
        }
        container["volumeMounts"] = json!(mounts);
        container["securityContext"] = blueprint.restricted(false);
        let term = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [run.node] }] });
        let account = Some(&writer.service_account_name).filter(|name| !name.is_empty());
        let spec = json!({
            "serviceAccountName": account,
            "automountServiceAccountToken": account.is_some(),
            // What it has written is thrown away, so there is nothing to end gracefully.
            "terminationGracePeriodSeconds": 2,
            "securityContext": blueprint.daemon.pod_security_context,
            "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] } } },
            "volumes": volumes,
        });
        blueprint.job_pod(COMPONENT, container, spec)
    }

    fn container(
        &self,
        writer: &CacheWriterSpec,
        run: &Run,
        keys: &BTreeMap<String, ByteString>,
        blueprint: &Blueprint,
    ) -> Value {
        let mut container = json!(writer.container);
        let spec = &self.model.spec;
        let settings = blueprint.settings;
        let mut args = writer.container.args.clone();
        let mut of_tenant = Vec::new();
        let mut env = vec![json!({ "name": "HOME", "value": "/tmp" })];
        if writer.container.image.is_none() {
            container["image"] = json!(blueprint.daemon.image);
            container["imagePullPolicy"] = json!(blueprint.daemon.image_pull_policy);
            args.insert(0, "write".into());
            of_tenant.extend(spec.include.iter().map(|glob| format!("--include={glob}")));
            of_tenant.extend(spec.exclude.iter().map(|glob| format!("--exclude={glob}")));
        }
        of_tenant.push(spec.source.trim().into());
        // Else the kubelet would put the admin's variables into a tenant's text.
        args.extend(
            of_tenant
                .iter()
                .map(|text| text.replace('$', "$$"))
                .chain([WRITER_FOLDER.into()]),
        );

        env.extend(
            settings
                .hub_endpoint
                .iter()
                .map(|it| json!({ "name": "HF_ENDPOINT", "value": it })),
        );
        env.extend(settings.daemon.env.iter().cloned());
        for name in ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"]
            .iter()
            .filter(|_| settings.ca_bundle.is_some())
        {
            env.push(json!({ "name": name, "value": format!("{SECRETS}/{BUNDLE_FILE}") }));
        }
        env.extend(writer.container.env.iter().map(|it| json!(it)));
        let is_variable = |(key, value): &(&String, &ByteString)| {
            !key.starts_with(|c: char| c.is_ascii_digit())
                && str::from_utf8(&value.0).is_ok_and(|it| !it.contains('\0'))
        };
        let from_secret = |(key, _)| json!({ "name": key, "valueFrom": { "secretKeyRef": { "name": run.id, "key": key } } });
        env.extend(keys.iter().filter(is_variable).map(from_secret));
        let is_last = |(index, it): &(usize, &Value)| {
            !env[index + 1..]
                .iter()
                .any(|later| later["name"] == it["name"])
        };
        container["env"] = env
            .iter()
            .enumerate()
            .filter(is_last)
            .map(|(_, it)| it.clone())
            .collect();
        container["args"] = json!(args);
        container
    }
}
