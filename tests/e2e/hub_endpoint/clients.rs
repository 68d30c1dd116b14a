//! What the real clients get.

use super::*;
use crate::real_hub::{MODEL, sandbox_at_real_hub};

#[test]
fn every_client_works_cold_warm_and_warm_with_the_hub_throttling_or_down() {
    let sandbox = Sandbox::new();
    let published = sandbox.publish_for_clients();
    sandbox.origin.behave(|behavior| {
        behavior.offers_xet = true;
        behavior.page_size = Some(2);
    });
    let mut endpoint = sandbox.endpoint(&["--hub-refresh-after", "1s"]);
    let run_clients = |endpoint: &Endpoint| {
        let ran = endpoint
            .begin(&[], "sh", &["-ec", &published.script()])
            .finish();
        published.assert_all_worked(ran);
    };
    let stale_answers =
        |endpoint: &Endpoint| endpoint.server.metric("modelcache_hub_stale_answers_total");

    run_clients(&endpoint);
    assert_eq!(sandbox.origin.bytes_sent_of("a-F16.gguf"), 0);
    let sent = sandbox.origin.bytes_sent();
    run_clients(&endpoint);

    sandbox
        .origin
        .behave(|behavior| behavior.throttles_for = Some(240));
    run_clients(&endpoint);
    assert!(stale_answers(&endpoint) > 0);
    let (cold, _) = weights_in(&sandbox, "o/cold", MIB);
    endpoint
        .curl(&cold, &[])
        .assert_refuses(429, &["limits our rate", "retry-after: 2"]);

    sandbox.origin.set_down(true);
    endpoint.restart();
    run_clients(&endpoint);
    assert!(stale_answers(&endpoint) > 0);
    assert_eq!(sandbox.origin.bytes_sent(), sent);
    endpoint
        .curl(&cold, &[])
        .assert_refuses(503, &["modelcache: "]);
}

#[test]
fn a_client_whose_cache_offers_xet_is_told_how_to_go_on() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    sandbox.origin.behave(|hub| hub.offers_xet = true);
    let cache = sandbox.path("earlier");
    let args = ["download", "--quiet", "--cache-dir", &cache, "o/m"];
    let direct = [&args[..], &["--include", "*.json"]].concat();
    sandbox.spawn_program("hf", &direct).finish().succeeds();

    let endpoint = sandbox.endpoint(&[]);
    let download = |variables| endpoint.begin(variables, "hf", &args).finish();
    download(&[]).fails(1, &["HF_HUB_DISABLE_XET=1"]);
    model.assert_in(download(&[("HF_HUB_DISABLE_XET", "1")]).folder());
}

const ERRORS: &str = r#"
import huggingface_hub as hub
def outcome(call, *args, **kwargs):
    try: call(*args, **kwargs)
    except Exception as error: print(type(error).__name__, "unset HF_ENDPOINT" in str(error))
outcome(hub.snapshot_download, "o/missing")
outcome(hub.hf_hub_download, "o/missing", "config.json", repo_type="dataset")
outcome(hub.snapshot_download, "o/m", revision="v9")
outcome(hub.hf_hub_download, "o/m", "config.json", revision="refs/pr/9")
outcome(hub.hf_hub_download, "o/m", "sub")
print(hub.try_to_load_from_cache("o/m", "sub") is hub._CACHED_NO_EXIST)
outcome(hub.create_repo, "o/new")
outcome(hub.upload_file, path_or_fileobj=b"x" * 9_000_000, path_in_repo="x", repo_id="o/m")
outcome(hub.delete_repo, "o/m")
outcome(hub.update_repo_settings, "o/m", private=True)
outcome(hub.whoami, token="hf_any")
"#;

#[test]
fn what_is_missing_raises_the_clients_usual_errors_and_writes_are_refused() {
    at_once([false, true], |gives_no_error_codes| {
        let sandbox = Sandbox::new();
        sandbox.model("o/m", 9);
        sandbox
            .origin
            .behave(|behavior| behavior.gives_no_error_codes = gives_no_error_codes);
        let endpoint = sandbox.endpoint(&[]);
        let ran = endpoint
            .begin(&[], "transformers-python", &["-c", ERRORS])
            .finish();

        let mut expected = vec!["RepositoryNotFoundError False"; 2];
        expected.extend(["RevisionNotFoundError False"; 2]);
        expected.extend(["RemoteEntryNotFoundError False", "True"]);
        expected.extend(["HfHubHTTPError True"; 5]);
        assert_eq!(Vec::from_iter(ran.succeeds().stdout.lines()), expected);
        assert!(
            sandbox
                .origin
                .requests()
                .iter()
                .all(|request| request.method == "GET")
        );
    });
}

#[test]
fn a_branch_moves_once_its_answer_is_due_and_a_commit_does_not() {
    let sandbox = Sandbox::new();
    let first = sandbox.model("o/m", MIB);
    let endpoint = sandbox.endpoint(&["--hub-refresh-after", "1s"]);
    first.assert_in(endpoint.download(&["o/m"]).folder());

    let second = sandbox.model("o/m", MIB + 1);
    eventually("the branch has moved", || {
        endpoint
            .curl(FILE, &["--head"])
            .headers
            .contains(&second.commit)
    });
    second.assert_in(endpoint.download(&["o/m"]).folder());
    first.assert_in(
        endpoint
            .download(&["o/m", "--revision", &first.commit])
            .folder(),
    );
    assert_eq!(
        sandbox.origin.bytes_sent_of("config.json")
            + sandbox.origin.bytes_sent_of("sub/config.json"),
        13
    );
}

#[test]
fn one_file_of_a_huge_dataset_lists_only_its_folder_and_a_listing_has_one_page() {
    let sandbox = Sandbox::new();
    let row = Content::new("row");
    let names: Vec<_> = (0..4000)
        .map(|number| format!("{}/{number}.csv", number % 40))
        .collect();
    let files: Vec<_> = names.iter().map(|name| (name.as_str(), &row)).collect();
    let commit = sandbox.origin.push("datasets/o/d", "main", &files);
    let endpoint = sandbox.endpoint(&[]);

    endpoint
        .curl("/datasets/o/d/resolve/main/7/47.csv", &[])
        .assert_is(&row);
    let listing = format!("/api/datasets/o/d/tree/{commit}/7");
    assert_eq!(
        api_calls(&sandbox),
        ["/api/datasets/o/d/revision/main", &listing]
    );
    for missing in ["7/48.csv", "77/1.csv"] {
        let answer = endpoint.curl(&format!("/datasets/o/d/resolve/main/{missing}"), &[]);
        answer.assert_refuses(404, &["entrynotfound", &commit]);
    }

    let tree = endpoint.curl("/api/datasets/o/d/tree/main?recursive=true", &[]);
    assert_eq!(tree.json().as_array().unwrap().len(), 4040);
    assert!(!tree.headers.contains("link:"));
}

#[test]
fn a_real_hub_model_gives_its_tokenizer_and_the_same_weights_as_without_the_endpoint() {
    let sandbox = sandbox_at_real_hub();
    let endpoint = sandbox.endpoint(&[]);
    let script = format!(
        "from transformers import AutoConfig, AutoTokenizer
print(AutoConfig.from_pretrained('{MODEL}').hidden_size)
print(AutoTokenizer.from_pretrained('{MODEL}').tokenize('Caches'))"
    );
    let ran = endpoint
        .begin(&[], "transformers-python", &["-c", &script])
        .finish();
    assert_eq!(ran.succeeds().stdout, "384\n['cache', '##s']\n");

    let through = endpoint.download(&[MODEL, WEIGHTS]).folder();
    let direct = sandbox
        .spawn_program("hf", &["download", "--quiet", MODEL, WEIGHTS])
        .finish()
        .folder();
    assert!(fs::read(&through).unwrap() == fs::read(&direct).unwrap());
    let name_of_blob = |link| fs::read_link(link).unwrap().file_name().unwrap().to_owned();
    assert_eq!(name_of_blob(&through), name_of_blob(&direct));
}
