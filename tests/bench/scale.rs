//! The real control plane and API server, with simulated daemons.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use modelcache_transport::{Authorities, Remote, Token, Trust};
use nix::sched::{CloneFlags, setns};

use crate::{harness::*, lab::*, memory_mib, pods::Cluster, simulated::Simulated, verdict};

const MODELS: usize = 100;
const ADDRESS: &str = "10.77.0.1:7071";
const REST: Duration = Duration::from_secs(30);

struct Figures {
    seconds: f64,
    memory_mib: f64,
    writes: usize,
    writes_at_rest: usize,
    reconnecting_seconds: f64,
    writes_after_restart: usize,
}

async fn post(client: &kube::Client, path: &str, object: Value) -> Value {
    let request =
        tonic::codegen::http::Request::post(path).header("content-type", "application/json");
    client
        .request(request.body(object.to_string().into_bytes()).unwrap())
        .await
        .unwrap()
}

/// Makes a ready node with a daemon's pod, and returns that pod's token.
async fn join(client: &kube::Client, name: &str) -> String {
    let labels = json!({ "modelcache.dev/group": "g", "app.kubernetes.io/component": "daemon" });
    let status = json!({ "conditions": [{ "type": "Ready", "status": "True" }] });
    post(
        client,
        "/api/v1/nodes",
        json!({ "metadata": { "name": name, "labels": labels }, "status": status }),
    )
    .await;
    let spec = json!({ "nodeName": name, "serviceAccountName": "modelcache-daemon", "containers": [{ "name": "c", "image": "i" }] });
    let home = "/api/v1/namespaces/modelcache";
    let pod = post(
        client,
        &format!("{home}/pods"),
        json!({ "metadata": { "name": name, "labels": labels }, "spec": spec }),
    )
    .await;
    let running =
        json!({ "status": { "containerStatuses": [{ "name": "c", "state": { "running": {} } }] } });
    let request = tonic::codegen::http::Request::patch(format!("{home}/pods/{name}/status"))
        .header("content-type", "application/merge-patch+json");
    client
        .request::<Value>(request.body(running.to_string().into_bytes()).unwrap())
        .await
        .unwrap();
    let bound =
        json!({ "apiVersion": "v1", "kind": "Pod", "name": name, "uid": pod["metadata"]["uid"] });
    let spec =
        json!({ "audiences": ["modelcache"], "expirationSeconds": 7200, "boundObjectRef": bound });
    text(
        &post(
            client,
            &format!("{home}/serviceaccounts/modelcache-daemon/token"),
            json!({ "spec": spec }),
        )
        .await["status"]["token"],
    )
    .into()
}

fn start_control_plane(lab: &Lab) -> Process {
    let variables = [
        ("KUBECONFIG", "control-plane.conf"),
        ("MODELCACHE_POD_NAMESPACE", "modelcache"),
        ("MODELCACHE_POD_NAME", "only"),
        ("MODELCACHE_POD_IP", "10.77.0.1"),
        ("MODELCACHE_DAEMON_DEFAULTS", r#"{"image": "i"}"#),
    ];
    let mut process =
        lab.sandbox
            .spawn_with(&variables, BINARY, &["controlplane", "--listen", ADDRESS]);
    process.logged("this replica leads");
    process
}

async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(
            started.elapsed().as_secs() < 900,
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Waits until nothing has been written for a while.
async fn settle(lab: &Lab) -> usize {
    let mut last = (lab.writes().len(), Instant::now());
    until("nothing is written", || {
        let writes = lab.writes().len();
        last = if writes == last.0 {
            last
        } else {
            (writes, Instant::now())
        };
        last.1.elapsed().as_secs() >= 10
    })
    .await;
    last.0
}

async fn run(lab: &Lab, nodes: usize) -> Figures {
    let kubeconfig = kube::config::Kubeconfig::read_from(in_lab("admin.conf")).unwrap();
    let client = &kube::Client::try_from(
        kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default())
            .await
            .unwrap(),
    )
    .unwrap();
    let joining = stream::iter(0..nodes).map(|index| async move {
        (
            format!("n{index}"),
            join(client, &format!("n{index}")).await,
        )
    });
    let tokens: Vec<_> = joining.buffered(16).collect().await;
    let mut control_plane = start_control_plane(lab);
    let bundle = eventually_some("the CA is published", || {
        Some(
            lab.get("configmap modelcache-ca -n modelcache")["data"]["ca.crt"]
                .as_str()?
                .to_owned(),
        )
    });
    let start = |(name, token)| {
        let authorities = Some(Authorities::Pem(bundle.clone()));
        let server_name = Some("modelcache".into());
        let trust = Trust {
            authorities,
            server_name,
            token: Some(Token::Fixed(token)),
            insecure: false,
        };
        Simulated::start(
            name,
            Remote::new("the control plane", ADDRESS, trust).unwrap(),
        )
    };
    let daemons: Vec<Arc<Simulated>> = tokens.into_iter().map(start).collect();
    let are_all = |is_connected| {
        daemons
            .iter()
            .all(|it| *it.is_connected.borrow() == is_connected)
    };
    until("all are connected", || are_all(true)).await;
    let before = settle(lab).await;
    let started = Instant::now();

    for index in 0..MODELS {
        lab.sandbox.origin.push(
            &format!("o/m{index}"),
            "main",
            &[("w.bin", &Content::noise(index as u64, 200_000))],
        );
        let model = json!({
            "apiVersion": "modelcache.dev/v1alpha1", "kind": "CachedModel", "metadata": { "name": format!("m{index}") },
            "spec": { "source": format!("hf://o/m{index}"), "nodeGroups": ["g"] },
        });
        post(
            client,
            "/apis/modelcache.dev/v1alpha1/namespaces/default/cachedmodels",
            model,
        )
        .await;
    }
    let everywhere = format!("{nodes}/{nodes}");
    until("all models are everywhere", || {
        assert!(!control_plane.has_ended(), "{}", control_plane.stderr());
        lab.sh("kubectl get cmodel")
            .lines()
            .filter(|it| it.contains(&everywhere) && it.contains("Cached"))
            .count()
            == MODELS
    })
    .await;
    let seconds = started.elapsed().as_secs_f64();
    let converged = settle(lab).await;
    assert_eq!(
        lab.sh("kubectl get cnode").matches("100/100").count(),
        nodes
    );
    tokio::time::sleep(REST).await;
    let statuses = || {
        lab.items("cmodel")
            .iter()
            .map(|it| it["status"].clone())
            .collect::<Vec<_>>()
    };
    let rested = lab.writes().len();
    let memory = memory_mib(&control_plane, "VmHWM");
    let earlier = statuses();

    control_plane.kill();
    until("all have noticed", || are_all(false)).await;
    let control_plane = start_control_plane(lab);
    let restarted = Instant::now();
    until("all are back", || are_all(true)).await;
    let reconnecting_seconds = restarted.elapsed().as_secs_f64();
    let after = settle(lab).await;
    assert!(statuses() == earlier, "a model's status has changed");
    Figures {
        seconds,
        memory_mib: memory.max(memory_mib(&control_plane, "VmHWM")),
        writes: converged - before,
        writes_at_rest: rested - converged,
        reconnecting_seconds,
        writes_after_restart: after - rested,
    }
}

fn with(nodes: usize) -> Figures {
    let _cluster = Cluster::start("up-head");
    let mut sandbox = Sandbox::with(origin_at(8080));
    sandbox.set("KUBECONFIG", &in_lab("admin.conf"));
    let lab = Lab { sandbox };
    lab.sh(&format!(
        "helm install modelcache {CHART} -n modelcache --create-namespace --set crds.upgrade=false,nodeGroups.g.storage.local.prepare=false
         cp $KUBECONFIG control-plane.conf; token=$(kubectl -n modelcache create token modelcache --duration 2h)
         export KUBECONFIG=control-plane.conf; kubectl config set-credentials it --token $token; kubectl config set-context --current --user it"
    ));
    // The runtime's threads, and the control plane, start in the network of this thread.
    let inside = || {
        setns(network_of("head"), CloneFlags::CLONE_NEWNET).unwrap();
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(run(&lab, nodes))
    };
    std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
}

pub fn measure() -> String {
    let [few, many] = [100, 1000].map(with);
    let mut table =
        "| 100 models | 100 daemons | 1,000 daemons | Ratio | Target | |\n|---|---|---|---|---|---|\n".to_owned();
    type Figure = fn(&Figures) -> f64;
    let growing: [(_, _, Figure); 3] = [
        ("Time until all are everywhere", " s", |it| it.seconds),
        ("Peak memory", " MiB", |it| it.memory_mib),
        ("API writes", "", |it| it.writes as f64),
    ];
    for (name, unit, figure) in growing {
        let few = figure(&few);
        let many = figure(&many);
        let is_memory = unit == " MiB";
        let ratio = many / few;
        let more = if is_memory { ", and under 512 MiB" } else { "" };
        let is_met = verdict(ratio <= 12.0 && (!is_memory || many < 512.0));
        table += &format!(
            "| {name} | {few:.0}{unit} | {many:.0}{unit} | {ratio:.1} | at most 12{more} | {is_met} |\n"
        );
    }
    let is_quiet = verdict(few.writes_at_rest + many.writes_at_rest == 0);
    table += &format!(
        "| API writes in 30 s at rest | {} | {} | | none | {is_quiet} |\n",
        few.writes_at_rest, many.writes_at_rest
    );
    table += &format!(
        "| After a kill, until all are back | {:.0} s | {:.0} s | | | |\n",
        few.reconnecting_seconds, many.reconnecting_seconds
    );
    table += &format!(
        "| API writes for that | {} | {} | | | |\n",
        few.writes_after_restart, many.writes_after_restart
    );
    format!("{table}\nEvery model's status was the same after the kill as before.")
}
