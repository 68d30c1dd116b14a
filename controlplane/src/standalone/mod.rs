//! The shell without Kubernetes: state lives in a folder, and a node exists because its daemon connects.

mod folder;

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use modelcache_manifest::{Error, ModelKey, Name, NodeName, NodeReport, PinId, Reason, Result};
use modelcache_origin::{Credentials, Origins};
use modelcache_transport::Services;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::metadata::MetadataMap;

use self::folder::Folder;
use crate::{
    authority::{Authority, Operation},
    engine::{
        Engine,
        nodes::{Membership, name_taken},
    },
    model::{Model, Spec, Status},
    policy::placement::Placement,
    service,
    storage::{Manifest, Storage},
};

/// Below the daemon's own limit on a call.
const REQUEST_WAIT: Duration = Duration::from_secs(100);

pub struct Settings {
    pub state_dir: PathBuf,
    /// Used for every model.
    /// Whether daemons get this process's credentials. If not, each uses its own.
    pub share_credentials: bool,
    /// How long a node counts after its daemon has gone, so that a restart does not change a model's status.
    pub node_timeout: Duration,
    /// Not where a daemon on the same port has that route.
    pub serves_metrics: bool,
}

type Pending = Shared<BoxFuture<'static, Result<()>>>;

struct Standalone {
    settings: Settings,
    folder: Arc<Folder>,
    /// Held through each change, so that the folder and the engine see changes in one order.
    models: Mutex<BTreeMap<ModelKey, Model>>,
    saved_nodes: Mutex<BTreeMap<NodeName, Name>>,
    requests: Mutex<HashMap<(ModelKey, Vec<String>), Pending>>,
}

/// Loads the state, and returns the services that act on it.
pub fn start(
    settings: Settings,
    origins: Origins,
    shutdown: CancellationToken,
) -> Result<Services> {
    let folder = Arc::new(Folder::open(&settings.state_dir)?);
    let models = folder.models()?;
    let nodes = folder.nodes()?;
    let shell = Arc::new(Standalone {
        settings,
        folder: folder.clone(),
        models: Mutex::new(
            models
                .iter()
                .map(|(model, _)| (model.key.clone(), model.clone()))
                .collect(),
        ),
        saved_nodes: Mutex::new(nodes.clone()),
        requests: Mutex::default(),
    });
    let engine = Engine::new(folder.epoch, shell.clone(), origins, shutdown.clone());
    nodes
        .into_iter()
        .for_each(|(node, group)| put_node(&engine, node, group));
    for (model, status) in models {
        let placement = placement(&model);
        match status {
            Ok(status) => engine.put_model(model, placement, || status),
            Err(unreadable) => engine.freeze_model(model, placement, &unreadable),
        }
    }
    tokio::spawn(
        shutdown.run_until_cancelled_owned(shell.clone().forget_silent_nodes(engine.clone())),
    );
    let metrics = Arc::new(crate::metrics::Metrics::default());
    metrics.lead(engine.clone());
    let routes = if shell.settings.serves_metrics {
        metrics.routes()
    } else {
        Default::default()
    };
    Ok(service::services(engine, shell).http(routes))
}

fn put_node(engine: &Engine, node: NodeName, group: Name) {
    engine.nodes.put(
        node,
        Membership {
            group,
            uid: String::new(),
            is_live: true,
            zone: String::new(),
        },
        NodeReport::default,
    );
}

fn placement(model: &Model) -> Placement {
    let groups = model.spec.groups();
    Placement {
        obstacle: groups.as_ref().err().cloned(),
        groups: groups
            .into_iter()
            .flatten()
            .map(|group| (group, Default::default()))
            .collect(),
        ..Placement::default()
    }
}

fn random_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

impl Standalone {
    async fn with_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.folder.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&folder)).await;
        outcome.map_err(|error| Error::new(Reason::Internal, error.to_string()))?
    }

    async fn forget_silent_nodes(self: Arc<Self>, engine: Arc<Engine>) {
        let timeout = self.settings.node_timeout;
        loop {
            tokio::time::sleep((timeout / 10).max(Duration::from_millis(50))).await;
            if engine.nodes.retain(|_, node| {
                node.silent_since
                    .is_none_or(|since| since.elapsed() < timeout)
            }) {
                self.save_nodes(&engine).await;
            }
        }
    }

    async fn save_nodes(&self, engine: &Engine) {
        let mut saved = self.saved_nodes.lock().await;
        let nodes: BTreeMap<_, _> = engine
            .nodes
            .all()
            .into_iter()
            .map(|(name, node)| (name, node.membership.group))
            .collect();
        if nodes != *saved {
            match self
                .with_folder(move |folder| folder.save_nodes(&nodes).map(|()| nodes))
                .await
            {
                Ok(nodes) => *saved = nodes,
                Err(error) => tracing::warn!(
                    "a restart would forget the latest nodes until they connect: {error}"
                ),
            }
        }
    }

    /// Returns the model as stored, and whether it is new.
    async fn change(
        &self,
        engine: &Arc<Engine>,
        key: &ModelKey,
        refresh: bool,
        spec_after: impl FnOnce(Option<&Spec>) -> Result<Spec>,
    ) -> Result<(Model, bool)> {
        let mut models = self.models.lock().await;
        if let Ok(entry) = engine.models.get(key) {
            entry.snapshot().check_readable()?;
        }
        let earlier = models.get(key);
        let spec = spec_after(earlier.map(|model| &model.spec))?;
        if spec.secret.is_some() || spec.service_account.is_some() {
            let remedy = "here, give the control plane variables such as HF_TOKEN instead";
            return Err(Error::invalid(format!(
                "secretRef and serviceAccountName need Kubernetes; {remedy}"
            )));
        }
        if spec.writer.is_some() {
            return Err(Error::invalid(
                "a writer needs Kubernetes; here, put its output where a source can name it",
            ));
        }
        let model = match earlier {
            Some(earlier) if earlier.spec == spec && !refresh => {
                return Ok((earlier.clone(), false));
            }
            Some(earlier) => Model {
                generation: earlier.generation + i64::from(earlier.spec != spec),
                refresh: if refresh {
                    random_id()
                } else {
                    earlier.refresh.clone()
                },
                spec,
                ..earlier.clone()
            },
            None => Model {
                key: key.clone(),
                uid: random_id(),
                generation: 1,
                spec,
                refresh: String::new(),
            },
        };
        let model = self
            .with_folder(move |folder| folder.save_model(&model).map(|()| model))
            .await?;
        let is_new = models.insert(key.clone(), model.clone()).is_none();
        engine.put_model(model.clone(), placement(&model), Status::default);
        Ok((model, is_new))
    }

    /// A source that does not resolve leaves no model behind, so a typo is forgotten once it is reported.
    async fn add_groups(&self, engine: &Arc<Engine>, key: &ModelKey, asked: Spec) -> Result<()> {
        let widened = |earlier: Option<&Spec>| match earlier {
            None => Ok(asked.clone()),
            Some(earlier) if earlier.request()?.identity() == asked.request()?.identity() => Spec {
                node_groups: [&earlier.node_groups[..], &asked.node_groups].concat(),
                ..asked.clone()
            }
            .canonical(),
            Some(_) => Err(Error::invalid(format!(
                "the name {key} is taken by another source; unassign that model"
            ))),
        };
        let (model, is_new) = self.change(engine, key, false, widened).await?;
        let error = engine
            .models
            .wait_for_resolution(&model, REQUEST_WAIT)
            .await
            .and_then(|snapshot| snapshot.assignment.error.clone());
        if is_new && error.is_some() {
            self.unassign(engine, key).await?;
        }
        error.map_or(Ok(()), Err)
    }
}

#[async_trait::async_trait]
impl Storage for Standalone {
    async fn save_status(&self, model: &Model, _: &Status, status: &Status) -> Result<()> {
        let model = model.clone();
        let status = status.clone();
        self.with_folder(move |folder| folder.save_status(&model, &status))
            .await
    }

    async fn create_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let model = model.clone();
        self.with_folder(move |folder| folder.create_manifest(&model, manifest, content))
            .await
    }

    async fn read_manifest(&self, model: &Model, manifest: Manifest) -> Result<Vec<u8>> {
        let model = model.clone();
        self.with_folder(move |folder| folder.read_manifest(&model, manifest))
            .await
    }

    async fn remove_manifests(&self, model: &Model, pin: PinId) -> Result<()> {
        let model = model.clone();
        let both = [Manifest::Seal(pin), Manifest::Pin(pin)];
        self.with_folder(move |folder| {
            both.into_iter()
                .try_for_each(|it| folder.remove_manifest(&model, it))
        })
        .await
    }

    async fn credentials(&self, model: &Model) -> Result<Credentials> {
        Credentials::from_env(&model.spec.request()?.source).await
    }
}

/// The listener has checked the one token, if there is one, so whoever gets here may do anything.
#[async_trait::async_trait]
impl Authority for Standalone {
    async fn authorize(&self, _: &MetadataMap, _: Operation<'_>) -> Result<(), tonic::Status> {
        Ok(())
    }

    async fn identify(&self, _: &MetadataMap) -> Result<Option<NodeName>, tonic::Status> {
        Ok(None)
    }

    async fn admit(&self, engine: &Engine, node: &NodeName, group: &Name) -> Result<()> {
        if engine
            .nodes
            .get(node)
            .is_some_and(|known| known.silent_since.is_none() && known.membership.group != *group)
        {
            return Err(name_taken(node));
        }
        put_node(engine, node.clone(), group.clone());
        self.save_nodes(engine).await;
        Ok(())
    }

    fn shares_credentials(&self) -> bool {
        self.settings.share_credentials
    }

    async fn assign(
        &self,
        engine: &Arc<Engine>,
        key: &ModelKey,
        spec: Spec,
        refresh: bool,
    ) -> Result<Model> {
        Ok(self.change(engine, key, refresh, |_| Ok(spec)).await?.0)
    }

    async fn unassign(&self, engine: &Engine, key: &ModelKey) -> Result<bool> {
        let mut models = self.models.lock().await;
        let Some(model) = models.get(key).cloned() else {
            return Ok(false);
        };
        self.with_folder(move |folder| folder.remove_model(&model))
            .await?;
        models.remove(key);
        engine.models.remove(key);
        Ok(true)
    }

    /// Callers who ask for the same thing share one attempt, which goes on if they leave.
    async fn request(
        self: Arc<Self>,
        engine: Arc<Engine>,
        key: ModelKey,
        spec: Spec,
    ) -> Result<()> {
        let id = (key, spec.node_groups.clone());
        let shell = self.clone();
        let start = |id: &(ModelKey, _)| {
            let id = id.clone();
            let attempt = tokio::spawn(async move {
                let outcome = shell.add_groups(&engine, &id.0, spec).await;
                shell.requests.lock().await.remove(&id);
                outcome
            });
            attempt
                .map(|it| it.map_err(|error| Error::new(Reason::Internal, error.to_string()))?)
                .boxed()
                .shared()
        };
        let pending = self
            .requests
            .lock()
            .await
            .entry(id)
            .or_insert_with_key(start)
            .clone();
        pending.await
    }
}
