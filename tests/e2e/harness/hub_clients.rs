//! The real Hugging Face clients, and repositories for them.

use std::fs;

use super::{Content, MIB, Process, Ran, Sandbox, Server, assert_says, eventually_some, json};

const PYTHON_CLIENTS: &str = include_str!("hub_clients.py");
pub const GGUF_REPO: &str = "clients/model-GGUF";
/// It has llama.cpp load a model, and print two tokens.
pub const LLAMA_CLI: &str = "llama-cli --single-turn --prompt hi --n-predict 2 --temp 0 \
                             --threads 1 --ctx-size 256 --no-warmup -hf clients/model-GGUF";

/// The large files of the clients' repositories.
pub struct Published {
    weights: Content,
    data: Content,
    pub gguf: Content,
}

impl Published {
    /// A script for `sh -e` that runs every client. Each run starts with an empty cache.
    pub fn script(&self) -> String {
        format!(
            r#"mkdir -p "${{HF_HUB_CACHE:=$HOME}}"
export HF_HUB_CACHE="$(mktemp -d "$HF_HUB_CACHE/XXXXXX")"
cd "$HF_HUB_CACHE"
sha256sum "$(hf download --quiet clients/model)/model.safetensors"
{LLAMA_CLI} </dev/null
cat models--clients--model-GGUF/blobs/* | sha256sum
transformers-python - <<'END'
{PYTHON_CLIENTS}
END
"#
        )
    }

    #[track_caller]
    pub fn assert_all_worked(&self, ran: Ran) {
        let digests = [&self.weights, &self.gguf, &self.data].map(Content::sha256);
        assert_says(&ran.succeeds().stdout, &digests);
    }
}

/// A daemon with a Hub endpoint.
pub struct Endpoint<'a> {
    pub server: Server<'a>,
    pub url: String,
}

/// An answer as curl got it.
#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub headers: String,
    pub body: Vec<u8>,
    /// Whether all of the body came.
    pub is_complete: bool,
}

impl Sandbox {
    pub fn publish_for_clients(&self) -> Published {
        let script = self.write("tiny_llama.py", include_str!("tiny_llama.py"));
        self.shell(&format!("weights-python {script} tiny.gguf"));
        let published = Published {
            weights: Content::noise(20, 5 * MIB + 20),
            data: Content::noise(21, 3 * MIB + 21),
            gguf: Content::new(fs::read(self.path("tiny.gguf")).unwrap()),
        };

        let tokenizer = json!({
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": { "type": "Whitespace" },
            "model": {
                "type": "WordLevel",
                "vocab": { "?": 0, "hello": 1, "world": 2 },
                "unk_token": "?",
            },
        });
        let files = [
            (
                "config.json",
                &Content::new(r#"{"model_type": "gpt2", "n_layer": 7}"#),
            ),
            ("tokenizer.json", &Content::new(tokenizer.to_string())),
            (
                "tokenizer_config.json",
                &Content::new(r#"{"tokenizer_class": "PreTrainedTokenizerFast"}"#),
            ),
            ("sub dir/ü.json", &Content::new("{}")),
            ("empty", &Content::new("")),
            ("model.safetensors", &published.weights),
        ];
        self.origin.push("clients/model", "main", &files);
        let quantisations = [
            ("a-F16.gguf", &Content::new("not asked for")),
            ("b-Q8_0.gguf", &Content::new("nor this")),
            ("c-Q4_K_M.gguf", &published.gguf),
        ];
        self.origin.push(GGUF_REPO, "main", &quantisations);
        self.origin.push(
            "datasets/clients/data",
            "main",
            &[("train/0.parquet", &published.data)],
        );
        published
    }

    /// Starts `serve` with a Hub endpoint.
    pub fn endpoint(&self, more: &[&str]) -> Endpoint<'_> {
        Endpoint::of(self.server(&[&["serve"], &HUB_LISTEN[..], more].concat()))
    }

    pub fn endpoint_in(&self, control_plane: &Server, node: &str, more: &[&str]) -> Endpoint<'_> {
        Endpoint::of(self.daemon_with(control_plane, node, &[&HUB_LISTEN[..], more].concat()))
    }
}

const HUB_LISTEN: [&str; 2] = ["--hub-listen", "127.0.0.1:0"];

impl<'a> Endpoint<'a> {
    pub fn of(mut server: Server<'a>) -> Self {
        let url = server.process.logged("the Hub endpoint is at ");
        Self { server, url }
    }

    /// Kills the daemon, and starts it again.
    pub fn restart(&mut self) {
        self.server.process.kill();
        self.server.start_again();
        self.url = self.server.process.logged("the Hub endpoint is at ");
    }

    /// Starts a client with an empty cache of its own.
    pub fn begin(&self, variables: &[(&str, &str)], program: &str, args: &[&str]) -> Process {
        let sandbox = self.server.sandbox;
        let cache = sandbox.path(&format!("client-{:08x}", fastrand::u32(..)));
        let own = [("HF_ENDPOINT", &*self.url), ("HF_HUB_CACHE", &cache)];
        sandbox.spawn_with(&[&own, variables].concat(), program, args)
    }

    pub fn begin_download(&self, args: &[&str]) -> Process {
        self.begin(&[], "hf", &[&["download", "--quiet"], args].concat())
    }

    pub fn download(&self, args: &[&str]) -> Ran {
        self.begin_download(args).finish()
    }

    /// Starts curl, which writes the body to `file` as it comes.
    pub fn begin_curl(&self, path: &str, file: &str, more: &[&str]) -> Process {
        let url = format!("{}{path}", self.url);
        let args = [
            "-sS",
            "--path-as-is",
            "--no-buffer",
            "--dump-header",
            "-",
            "-o",
            file,
            &url,
        ];
        self.begin(&[], "curl", &[&args, more].concat())
    }

    pub fn curl(&self, path: &str, more: &[&str]) -> Answer {
        let file = self
            .server
            .sandbox
            .path(&format!("body-{:08x}", fastrand::u32(..)));
        Answer::of(self.begin_curl(path, &file, more), &file)
    }

    /// Waits until a request gets this status.
    #[track_caller]
    pub fn await_status(&self, status: u16, path: &str, more: &[&str]) -> Answer {
        eventually_some(&format!("{path} gets {status}"), || {
            Some(self.curl(path, more)).filter(|answer| answer.status == status)
        })
    }
}

impl Answer {
    /// Waits until curl ends. `file` is where it writes the body.
    pub fn of(mut curl: Process, file: &str) -> Self {
        let ran = curl.finish();
        let headers = ran
            .stdout
            .rsplit("HTTP/1.1 ")
            .next()
            .unwrap()
            .to_lowercase();
        Self {
            status: headers
                .get(..3)
                .and_then(|status| status.parse().ok())
                .unwrap_or(0),
            headers,
            body: fs::read(file).unwrap_or_default(),
            is_complete: ran.code == Some(0),
        }
    }

    /// Checks that it is all of a file.
    #[track_caller]
    pub fn assert_is(&self, content: &Content) {
        assert!(self.status == 200 && self.is_complete, "{}", self.headers);
        assert!(
            self.body == content.read(0, content.size() as usize),
            "the bytes differ"
        );
    }

    #[track_caller]
    pub fn assert_refuses(&self, status: u16, parts: &[&str]) {
        assert_eq!(self.status, status, "{}", self.headers);
        assert_says(&self.headers, parts);
    }

    pub fn json(&self) -> super::Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}
