use std::sync::Arc;

use modelcache_manifest::ModelKey;
use serde_json::{Value, json};

use super::plan::CachePlanner;
use crate::{
    kubernetes::{
        cluster::view::ClusterView,
        compile_cache::{table::Stored, tests::*},
        crds::compile_cache::CompileKey,
        names::{GROUP, LAST_USED, warm_label},
        testing::*,
    },
    policy::drop_reason::DropReason,
};

fn plan<T>(
    cluster: &TestCluster,
    stored: &Stored,
    pods: Vec<Value>,
    ask: impl Fn(&CachePlanner) -> T,
) -> T {
    let pods: Vec<_> = pods.into_iter().map(keyed).map(Arc::new).collect();
    let view = ClusterView {
        daemons: &daemon(),
        ..cluster.view()
    };
    ask(&CachePlanner {
        stored,
        pods: &pods,
        failed_pods: 0,
        view: &view,
    })
}

fn fate(stored: &Stored, pods: Vec<Value>) -> Option<DropReason> {
    plan(&TestCluster::new(), stored, pods, |it| it.drop_reason())
}

fn last_used(key: &CompileKey, seconds: i64) -> Value {
    cache(key).with(
        &["metadata", "annotations", LAST_USED],
        seconds_ago(seconds),
    )
}

#[test]
fn only_a_pod_of_its_own_account_can_get_an_archive_dropped() {
    let archive = stored(cache(&usual_key()));
    let name = usual_key().name().unwrap();
    let report = json!({ "result": "Failed", "name": name, "uid": name, "isUnusable": true });
    let damaged = restored(starting("p"), report);
    let looping = exited(hit("p"), 1, 2);

    assert_eq!(fate(&archive, vec![exited(hit("p"), 1, 1)]), None);
    assert_eq!(fate(&archive, vec![exited(missed("p"), 1, 9)]), None);
    for (pod, reason) in [
        (damaged, DropReason::Unusable),
        (looping, DropReason::PodsFail),
    ] {
        assert_eq!(fate(&archive, vec![pod.clone()]), Some(reason));
        let stranger = pod.with(&["spec", "serviceAccountName"], "other");
        assert_eq!(fate(&archive, vec![stranger]), None);
    }
}

#[test]
fn an_archive_is_unused_only_while_no_pod_has_its_key() {
    let old = stored(last_used(&usual_key(), 86_401));
    assert_eq!(fate(&old, vec![]), Some(DropReason::Unused));
    let ended = hit("p").in_phase("Succeeded");
    assert_eq!(fate(&old, vec![ended]), Some(DropReason::Unused));
    assert_eq!(fate(&old, vec![hit("p")]), None);

    let notes_use = |seconds, pods| {
        let archive = stored(last_used(&usual_key(), seconds));
        plan(&TestCluster::new(), &archive, pods, |it| {
            it.note_use().is_some()
        })
    };
    assert!(notes_use(3600, vec![hit("p")]));
    assert!(!notes_use(3599, vec![hit("p")]));
    assert!(!notes_use(3600, vec![]));
}

#[test]
fn a_lost_archive_stays_until_a_pod_could_replace_it() {
    let mut lost = stored(cache(&usual_key()));
    lost.archive.as_mut().unwrap().is_lost = true;
    assert_eq!(fate(&lost, vec![hit("p")]), None);
    assert_eq!(fate(&lost, vec![missed("p")]), Some(DropReason::Lost));
}

#[test]
fn a_cache_with_no_archive_goes_after_ten_minutes() {
    let fate_at = |seconds| {
        let empty = Stored {
            archive: None,
            ..stored(cache(&usual_key()).aged(seconds))
        };
        fate(&empty, vec![missed("p")])
    };
    assert_eq!(fate_at(599), None);
    assert_eq!(fate_at(600), Some(DropReason::NotUploaded));
}

#[test]
fn beyond_the_limit_the_least_recently_used_goes_unless_a_pod_has_hit_it() {
    let labelled = |label: &str| CompileKey {
        label: label.into(),
        ..usual_key()
    };
    let caches = [
        last_used(&usual_key(), 30),
        last_used(&labelled("b"), 20),
        last_used(&labelled("c"), 10),
    ];
    let mut cluster = TestCluster::new();
    for cache in &caches {
        add(&mut cluster.objects.compile_caches, cache.clone());
    }
    let dropped = |pods: Vec<Value>| {
        caches.clone().map(|cache| {
            plan(&cluster, &stored(cache), pods.clone(), |it| {
                it.drop_reason().is_some()
            })
        })
    };
    assert_eq!(dropped(vec![]), [true, false, false]);
    assert_eq!(dropped(vec![hit("p")]), [false, true, false]);
}

#[test]
fn it_is_fetched_ahead_only_where_its_model_and_its_hardware_are() {
    let mut cluster = TestCluster::new();
    let warm = |name| {
        let node = plain(name).labelled(GROUP, "g");
        node.labelled(&warm_label("111111111111"), "true")
    };
    add(&mut cluster.objects.nodes, warm("warm"));
    add(
        &mut cluster.objects.nodes,
        warm("other").labelled("nvidia.com/gpu.product", "L4"),
    );

    let key = ModelKey::of_compile_cache("team", "c").unwrap();
    let placement = plan(&cluster, &stored(cache(&usual_key())), vec![], |planner| {
        planner.placement(&planner.model(&key))
    });
    assert_eq!(placement.fetched_ahead, ["warm".parse().unwrap()].into());
}
