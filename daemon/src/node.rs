//! Wires the daemon's parts together, and starts their tasks.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use modelcache_manifest::{Desired, Name, NodeName, Source};
use modelcache_store::{DaemonLock, model::Withdrawn};
use modelcache_transport::{Remote, Services, Trust, file_server, tls};
use tokio_util::sync::CancellationToken;

use crate::{
    api::{
        self, ensure::Ensurer, handler::Handler, list::Lister, lookup::Lookups, peers::PeerCatalog,
        query::SourceParser,
    },
    auth::{Auth, cluster::ClusterAuth, standalone::StandaloneAuth},
    cache::Cache,
    control::{
        admin_ops::AdminOps, client::ControlClient, diagnose::Doctor, reporter::Reporter,
        status::ControlStatus, stream::ControlStream,
    },
    gc::{quota::Quota, run::Evictor, unpublish::Unpublisher},
    hub::{self, HubSettings, HubSpace, Lender},
    mend::Mender,
    processor,
    replicas::{
        download::Downloader, model_dir, progress_file, reconcile::Reconciler, set::Replicas,
        writer_run::WriterHost,
    },
    scrub::{ScrubSettings, Scrubber},
    state_file::SavedState,
    tasks::Tasks,
    upload::{self, receiver::Receiver},
    views::Views,
    workloads::{HostProcesses, Pods, Workloads},
};

pub struct NodeSettings {
    pub name: NodeName,
    pub group: Name,
    pub control_plane: Remote,
    pub mode: Mode,
    /// The URL at which peers reach this node.
    pub address: String,
    pub zone: String,
    /// How to check peers, while the node has no certificate from the control plane.
    pub trust: Trust,
    pub scrub: ScrubSettings,
    /// How long the files of a collection's replaced or deleted member stay.
    pub keep_replaced_members: Duration,
    /// It is present if the node has a Hub endpoint.
    pub hub: Option<HubSettings>,
}

#[derive(Clone, Copy)]
pub enum Mode {
    /// Callers are pods. They get TLS and must show a token, and they mount the model folders.
    Cluster,
    Standalone {
        /// Whether the daemon may evict, although it does not know what is in use.
        evicts: bool,
    },
}

/// The parts that are the same in every mode, and that those of a mode are built from.
struct Base {
    cache: Cache,
    control: ControlClient,
    status: Arc<ControlStatus>,
    replicas: Arc<Replicas>,
    tasks: Tasks,
}

/// The parts that depend on the [`Mode`].
struct ModeParts {
    auth: Arc<dyn Auth>,
    workloads: Arc<dyn Workloads>,
    parse_source: SourceParser,
    trims_to_budget: bool,
    has_pods: bool,
}

impl ModeParts {
    async fn choose(settings: &NodeSettings, base: &Base) -> Self {
        let name = settings.name.clone();
        let trust = settings.trust.clone();
        let status = base.status.clone();
        match settings.mode {
            Mode::Cluster => {
                let saved = SavedState::start(base.cache.store().clone(), &base.tasks);
                Self {
                    auth: Arc::new(
                        ClusterAuth::load(name, trust, base.control.clone(), saved).await,
                    ),
                    workloads: Arc::new(Pods {
                        group: settings.group.clone(),
                        control: base.control.clone(),
                        status,
                        shutdown: base.tasks.shutdown.clone(),
                    }),
                    // Only a cluster has writers, whose sources may have any scheme.
                    parse_source: Source::of_any_scheme,
                    trims_to_budget: true,
                    has_pods: true,
                }
            }
            Mode::Standalone { evicts } => Self {
                auth: Arc::new(StandaloneAuth { name, trust }),
                workloads: Arc::new(HostProcesses {
                    allows_eviction: evicts,
                    status,
                }),
                parse_source: str::parse,
                trims_to_budget: evicts,
                has_pods: false,
            },
        }
    }
}

/// A running daemon.
pub struct Node {
    services: Services,
    hub_endpoint: Option<Arc<dyn file_server::Handler>>,
    auth: Arc<dyn Auth>,
    tasks: Tasks,
    assignments: Arc<SavedState<Desired>>,
    _lock: Arc<Mutex<DaemonLock>>,
}

impl Node {
    /// Returns once the daemon can answer for what it held before. That needs no control plane.
    pub async fn start(
        settings: NodeSettings,
        cache: Cache,
        lock: DaemonLock,
        shutdown: CancellationToken,
    ) -> Self {
        if let Err(error) = cache.with_store(Withdrawn::restore_all).await {
            tracing::error!(
                "a folder stays withdrawn after an eviction that was cut short: {error}"
            );
        }

        let base = Base {
            control: ControlClient::new(settings.control_plane.clone(), settings.name.clone()),
            status: Arc::default(),
            replicas: Arc::new(Replicas::new(cache.clone(), shutdown.clone())),
            tasks: Tasks::new(shutdown),
            cache,
        };
        let mode = ModeParts::choose(&settings, &base).await;
        let Base {
            cache,
            control,
            status,
            replicas,
            tasks,
        } = &base;

        let hub_space = HubSpace::new(cache.clone(), settings.hub.as_ref().map(|hub| hub.limit));
        let evictor = Arc::new(Evictor::new(
            cache.clone(),
            replicas.clone(),
            mode.workloads.clone(),
            hub_space.clone(),
            tasks.clone(),
        ));
        let lock = Arc::new(Mutex::new(lock));
        let mender = Arc::new(Mender {
            cache: cache.clone(),
            control: control.clone(),
            status: status.clone(),
            replicas: replicas.clone(),
            workloads: mode.workloads.clone(),
            lock: lock.clone(),
        });
        let scrubber = Arc::new(Scrubber::new(
            cache.clone(),
            replicas.clone(),
            mender.clone(),
        ));
        let quota = Arc::new(Quota::new(cache.clone(), evictor.clone()));
        let reconciler = wire_reconciler(&base, &mode, &evictor, quota.clone());
        let receiver = Arc::new(Receiver {
            cache: cache.clone(),
            replicas: replicas.clone(),
            evictor: evictor.clone(),
            quota,
        });
        let lookups = Arc::new(Lookups {
            node: settings.name.clone(),
            group: settings.group.clone(),
            cache: cache.clone(),
            replicas: replicas.clone(),
            workloads: mode.workloads.clone(),
        });
        let lister = Arc::new(Lister {
            cache: cache.clone(),
            replicas: replicas.clone(),
            lookups: lookups.clone(),
            evictor: evictor.clone(),
        });

        let assignments = SavedState::start(cache.store().clone(), tasks);
        reconciler
            .apply(load_assignments(&assignments, cache).await)
            .await;

        let stream = ControlStream {
            cache: cache.clone(),
            control: control.clone(),
            status: status.clone(),
            auth: mode.auth.clone(),
            replicas: replicas.clone(),
            reconciler,
            assignments: assignments.clone(),
            reporter: Reporter {
                cache: cache.clone(),
                replicas: replicas.clone(),
                evictor: evictor.clone(),
                hub_space: hub_space.clone(),
            },
            admin_ops: Arc::new(AdminOps {
                cache: cache.clone(),
                replicas: replicas.clone(),
                control: control.clone(),
                lister: lister.clone(),
                scrubber: scrubber.clone(),
                evictor: evictor.clone(),
                receiver: receiver.clone(),
                doctor: Doctor {
                    cache: cache.clone(),
                    control: control.clone(),
                    auth: mode.auth.clone(),
                    replicas: replicas.clone(),
                    workloads: mode.workloads.clone(),
                },
            }),
            hello: modelcache_proto::fleet::Hello {
                node: settings.name.to_string(),
                group: settings.group.to_string(),
                instance: format!("{:016x}", fastrand::u64(..)),
                address: settings.address,
                zone: settings.zone,
                defers_access: true,
                takes_removals: true,
                processor: processor::describe(),
            },
        };
        tasks.spawn_until_shutdown(stream.stay_connected());
        tasks.spawn_until_shutdown(mender.inspect_periodically(settings.scrub.check_interval()));
        tasks.spawn_until_shutdown(scrubber.clone().scrub_periodically(settings.scrub));
        let views = Views {
            cache: cache.clone(),
            replicas: replicas.clone(),
            status: status.clone(),
            keep_replaced: settings.keep_replaced_members,
            has_pods: mode.has_pods,
        };
        tasks.spawn_until_shutdown(views.run());
        if mode.trims_to_budget {
            tasks.spawn_until_shutdown(evictor.clone().trim_periodically());
        }
        if mode.has_pods {
            start_pod_tasks(&base, &mode);
        }

        let ensurer = Ensurer {
            lookups: lookups.clone(),
            control: control.clone(),
            replicas: replicas.clone(),
            shutdown: tasks.shutdown.clone(),
        };
        let mut hub_endpoint = None;
        if let Some(hub_settings) = settings.hub {
            let surroundings = hub::Surroundings {
                cache: cache.clone(),
                control: control.clone(),
                status: status.clone(),
                auth: mode.auth.clone(),
                space: hub_space.clone(),
                evictor,
                ensurer: ensurer.clone(),
                tasks: tasks.clone(),
            };
            hub_endpoint = Some(hub::start(hub_settings, settings.scrub, surroundings).await);
        }
        let lender = Lender::routes(cache.clone(), control.clone(), mode.auth.clone(), hub_space);

        let handler = Handler {
            auth: mode.auth.clone(),
            parse_source: mode.parse_source,
            ensurer,
            lookups,
            lister,
        };
        let peers = PeerCatalog {
            cache: cache.clone(),
            auth: mode.auth.clone(),
            replicas: replicas.clone(),
            scrubber,
        };
        Self {
            services: wire_services(&base, handler, peers, receiver).http(lender),
            hub_endpoint,
            auth: mode.auth,
            tasks: base.tasks,
            assignments,
            _lock: lock,
        }
    }

    pub fn services(&self) -> Services {
        self.services.clone()
    }

    pub fn hub_endpoint(&self) -> Option<Arc<dyn file_server::Handler>> {
        self.hub_endpoint.clone()
    }

    /// Returns a function that gives the node's current certificate in a cluster. That gives `None`
    /// until a new daemon has reached the control plane.
    pub fn server_tls(&self) -> impl Fn() -> Option<Arc<tls::ServerConfig>> + Send + Sync + use<> {
        let auth = self.auth.clone();
        move || auth.server_tls()
    }

    /// Waits for the shutdown, and then until all bytes that have arrived are on disk.
    pub async fn until_stopped(&self) {
        self.tasks.until_stopped().await;
        // After a failure, the snapshot and its log stay as they are.
        let _ = self.assignments.save_whole().await;
    }
}

/// Assignments that are lost are made up from the model folders, so that those still give hits.
/// They are not saved, since the file may only have been unreadable for a moment.
async fn load_assignments(saved: &SavedState<Desired>, cache: &Cache) -> Arc<Desired> {
    if let Some(desired) = saved.load().await {
        return desired;
    }
    let rebuilt = cache.with_store(model_dir::assignments_from_folders).await;
    let desired = Arc::new(
        rebuilt
            .inspect_err(|error| tracing::error!("{error}"))
            .unwrap_or_default(),
    );
    if !desired.models.is_empty() {
        tracing::warn!(
            "the saved assignments are lost; serving each model's current revision until the control plane answers"
        );
    }
    desired
}

fn wire_reconciler(
    base: &Base,
    mode: &ModeParts,
    evictor: &Arc<Evictor>,
    quota: Arc<Quota>,
) -> Arc<Reconciler> {
    let writers = WriterHost {
        cache: base.cache.clone(),
        control: base.control.clone(),
        replicas: base.replicas.clone(),
        evictor: evictor.clone(),
        quota: quota.clone(),
        tasks: base.tasks.clone(),
    };
    let downloader = Downloader {
        cache: base.cache.clone(),
        control: base.control.clone(),
        auth: mode.auth.clone(),
        replicas: base.replicas.clone(),
        evictor: evictor.clone(),
        quota,
        queue: Default::default(),
    };
    Arc::new(Reconciler {
        cache: base.cache.clone(),
        control: base.control.clone(),
        replicas: base.replicas.clone(),
        workloads: mode.workloads.clone(),
        tasks: base.tasks.clone(),
        writers,
        downloader,
        disk_slots: Default::default(),
    })
}

fn start_pod_tasks(base: &Base, mode: &ModeParts) {
    let unpublisher = Unpublisher {
        cache: base.cache.clone(),
        status: base.status.clone(),
        replicas: base.replicas.clone(),
        workloads: mode.workloads.clone(),
    };
    base.tasks.spawn_until_shutdown(Arc::new(unpublisher).run());
    base.tasks
        .spawn_until_shutdown(progress_file::post_continuously(
            base.cache.clone(),
            base.replicas.clone(),
        ));
}

fn wire_services(
    base: &Base,
    handler: Handler,
    peers: PeerCatalog,
    receiver: Arc<Receiver>,
) -> Services {
    let handler = Arc::new(handler);
    Services::default()
        .grpc(api::grpc::server(handler.clone()))
        .grpc(api::compile_caches::server(handler.clone()))
        .grpc(upload::call::server(
            receiver,
            base.control.clone(),
            base.tasks.clone(),
        ))
        .http(api::http::routes(handler))
        .http(api::metrics::routes(
            base.cache.clone(),
            base.replicas.clone(),
            base.status.clone(),
        ))
        .http(api::peers::routes(peers))
        .healthz(api::health::handler(
            base.cache.clone(),
            base.replicas.clone(),
        ))
}
