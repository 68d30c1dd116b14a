//! How archives are listed, counted and dropped.

use super::*;
use crate::cluster::self_service::{AS_TENANT, become_admin_of};

fn leaders_metric(lab: &Lab, series: &str) -> u64 {
    let page = lab.leaders_metrics();
    let mut lines = page.lines();
    let value = lines.find_map(|line| line.strip_prefix("modelcache_")?.strip_prefix(series));
    value.map_or(0, |value| value.trim().parse().unwrap())
}

#[test]
fn a_tenant_lists_explains_and_drops_an_archive_and_an_unused_one_goes() {
    let lab = turn();
    lab.namespace("kernels");
    become_admin_of(&lab, "kernels");
    let starts = || {
        let series = |result| format!(r#"compile_cache_starts_total{{result="{result}"}}"#);
        ["hit", "miss"].map(|result| leaders_metric(&lab, &series(result)))
    };
    let [hits, misses] = starts();

    lab.create(server("kernels/unused", "unused"));
    let cache = lab.save_kernels(server("kernels/first", "true"));
    let unused = lab.await_saved("kernels/unused");
    let name = text(&cache["metadata"]["name"]);
    lab.create(server("kernels/second", "true"));
    lab.assert_start("kernels/second", "Hit", &[name]);
    eventually("the starts are counted", || {
        starts() == [hits + 1, misses + 2]
    });
    let sizes = [&cache, &unused].map(|it| it["status"]["sizeBytes"].as_u64().unwrap());
    eventually("they count against the namespace", || {
        leaders_metric(&lab, r#"namespace_bytes{namespace="kernels"}"#) == sizes[0] + sizes[1]
    });

    let why = lab
        .plugin(&format!("why pod/second {AS_TENANT}"))
        .succeeds();
    assert_says(&why.stdout, &["(compile cache)", "Hit", name]);
    for args in [format!("ls {AS_TENANT}"), "ls".into()] {
        let listed = lab.plugin(&args).succeeds().stdout;
        assert_says(&listed, &["COMPILE CACHE", name, "lab.local/busybox:1"]);
    }
    assert!(!lab.plugin("ls --models").succeeds().stdout.contains(name));
    let as_tenant = |command: &str| lab.try_sh(&format!("{command} {AS_TENANT}"));
    as_tenant(&format!("kubectl annotate compilecache {name} a=b")).fails(1, &["Forbidden"]);

    // Both seem long unused, but pods have the key of one.
    let backdate = "modelcache.dev/last-used=2020-01-01T00:00:00Z";
    lab.sh("kubectl -n kernels delete pod unused");
    eventually("the unused one has gone", || {
        lab.try_sh(&format!(
            "kubectl -n kernels annotate --overwrite compilecaches --all {backdate}"
        ));
        is_gone(&lab, &unused)
    });
    await_drop(&lab, &unused, "keepUnused");
    eventually("the use of the other is noted", || {
        let live = lab.get(&format!("compilecache {name} -n kernels"));
        text(&live["metadata"]["annotations"]["modelcache.dev/last-used"]) > "2021"
    });

    let drop = documented("drop a compile cache").replace("compile-3f9a1c0b7d52e84a6b10", name);
    as_tenant(drop.trim()).succeeds();
    let archive = archive_on("node1", "h100", &cache);
    eventually("the node has let go of it", || {
        lab.plugin("gc").succeeds();
        !archive.exists()
    });
    lab.create(server("kernels/third", "true"));
    assert_eq!(lab.kernel_of("kernels/third"), "third");
}

#[test]
fn an_archive_gives_way_to_a_model_that_needs_its_room() {
    let lab = turn();
    let spec = json!({ "storage": { "limit": "12Mi" } });
    group_on(&lab, "small", &["node2"], spec);
    let script = "head -c 7000000 /dev/zero > /modelcache/compile/large";
    let cache = lab.save_kernels(Pod::new("large").compiling("true", script).on("node2"));
    let archive = archive_on("node2", "small", &cache);
    lab.plugin("gc").succeeds();
    assert!(archive.exists());

    lab.cache("urgent", 7 * MIB + 301, &["small"]);
    lab.await_condition("cmodel urgent", "Ready=True/Cached");
    assert!(!archive.exists());
    eventually("the node counts only its model", || {
        let status = &lab.get("cachenode node2")["status"];
        status["display"]["models"] == "1/1" && status["display"]["summary"] == "Connected"
    });

    // The next pod finds that no node has it, and replaces it from another group.
    lab.create(Pod::new("next").compiling("true", script).on("node1"));
    await_drop(&lab, &cache, "no node has the archive");
    lab.await_saved("next");
}

#[test]
fn pods_that_keep_failing_after_a_hit_get_a_clean_start_and_the_archive_goes() {
    let lab = turn();
    let _jobs = lab.afterwards("kubectl delete jobs --all");
    // A kernel crashes every pod but the one that made it.
    let script = format!("{COMPILE}; test $(cat $CUDA_CACHE_PATH/kernel) = $(hostname) || exit 1");
    let pod = |name| {
        let mut pod = Pod::new(name).compiling("poison", "true").on("node1");
        let rest = pod.server()["command"][2].clone();
        pod.server()["command"][2] = json!(format!("{script}; {}", text(&rest)));
        pod
    };
    let run = |name: &str, end: &str| {
        run_job(&lab, name, "poisoned-jobs", &script);
        lab.sh(&format!(
            "kubectl wait --for condition={end} job/{name} --timeout 200s"
        ));
    };

    lab.create(pod("first"));
    run("maker", "Complete");
    let poisoned = lab.await_saved("first");
    lab.create(pod("looping"));

    // A Job's pods are not restarted, so their failures add up.
    let caches = lab.items("compilecaches");
    let mut caches = caches.iter();
    let of_jobs = caches
        .find(|it| it["spec"]["key"]["label"] == "poisoned-jobs")
        .unwrap();
    for name in ["one", "two", "three"] {
        assert!(!is_gone(&lab, of_jobs));
        run(name, "Failed");
    }
    await_drop(&lab, of_jobs, "keep failing");
    run("clean", "Complete");

    await_drop(&lab, &poisoned, "keep failing");
    assert_eq!(lab.kernel_of("looping"), "looping");
    assert_says(
        &lab.await_pod_event("looping", "CompileCacheCleared"),
        &["3 times"],
    );
    lab.await_saved("looping");
}
