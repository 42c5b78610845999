//! Headless Chromium, driven through ChromeDriver.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runlag_testkit::agent::{Running, eventually, free_port};
use runlag_testkit::tools;
use serde_json::{Value, json};
use tempfile::TempDir;

/// WebDriver's codes for keys.
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const HOME: &str = "\u{e011}";
pub const DOWN: &str = "\u{e015}";

pub struct Browser {
    /// The session's.
    url: String,
    _driver: Running,
    _profile: TempDir,
}

fn client() -> ureq::Agent {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    config.timeout_global(Some(Duration::from_secs(120))).build().new_agent()
}

fn post(url: &str, body: &Value) -> Result<Value> {
    let mut response = client().post(url).send(body.to_string())?;
    let text = response.body_mut().read_to_string()?;
    ensure!(response.status().is_success(), "{url} with {body}: {text}");
    Ok(serde_json::from_str::<Value>(&text)?["value"].take())
}

impl Browser {
    pub fn start() -> Result<Self> {
        tools::apt_install(&["chromium", "chromium-driver"])?;
        let (port, profile) = (free_port()?, tempfile::tempdir()?);
        let mut driver = Command::new("chromedriver");
        driver.arg(format!("--port={port}")).stdout(Stdio::null()).stderr(Stdio::null());
        let (driver, url) = (Running(driver.spawn()?), format!("http://127.0.0.1:{port}"));
        eventually("ChromeDriver", || Ok(client().get(format!("{url}/status")).call().ok()))?;
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
                     --disable-background-networking --disable-component-update --no-proxy-server \
                     --window-size=1280,1400";
        let mut flags = Vec::from_iter(flags.split(' ').map(String::from));
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        flags.push(format!("--user-data-dir={}", profile.path().display()));
        if tools::is_root()? {
            flags.push("--no-sandbox".into());
        }
        let wishes = json!({
            "goog:chromeOptions": { "args": flags },
            "goog:loggingPrefs": { "browser": "ALL" },
        });
        let url = format!("{url}/session");
        let session = post(&url, &json!({ "capabilities": { "alwaysMatch": wishes } }))?;
        let id = session["sessionId"].as_str().context("no session")?;
        Ok(Self { url: format!("{url}/{id}"), _driver: driver, _profile: profile })
    }

    fn call(&self, path: &str, body: Value) -> Result<Value> {
        post(&format!("{}/{path}", self.url), &body)
    }

    pub fn evaluate(&self, expression: &str) -> Result<Value> {
        self.call("execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn go(&self, url: &str) -> Result<()> {
        self.call("url", json!({ "url": url })).map(drop)
    }

    /// Opens one of the agent's views.
    pub fn open(&self, url: &str) -> Result<()> {
        self.load(|| self.go(url))
    }

    /// Does `action`, and waits until the page that it leads to has all its answers.
    pub fn load(&self, action: impl FnOnce() -> Result<()>) -> Result<()> {
        self.evaluate("document.querySelector('main')?.setAttribute('aria-busy', 'true')")?;
        action()?;
        eventually("the page to load", || {
            // A script fails if its document is replaced while it runs.
            let state = self.evaluate("document.querySelector('main')?.ariaBusy");
            Ok(state.ok().filter(|is_busy| is_busy == "false").map(drop))
        })
    }

    pub fn press(&self, keys: &str) -> Result<()> {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|stroke| json!({ "type": stroke, "value": key }))
        });
        let keyboard = json!({ "type": "key", "id": "keys", "actions": Vec::from_iter(strokes) });
        self.call("actions", json!({ "actions": [keyboard] })).map(drop)
    }

    /// Presses Tab until the focus is on something that `selector` matches.
    pub fn tab_to(&self, selector: &str) -> Result<()> {
        let is_there = format!("document.activeElement.matches({})", json!(selector));
        for _ in 0..200 {
            self.press(TAB)?;
            if self.evaluate(&is_there)? == true {
                return Ok(());
            }
        }
        anyhow::bail!("the keyboard cannot reach {selector} in {}", self.text("main")?)
    }

    pub fn follow(&self, selector: &str) -> Result<()> {
        self.tab_to(selector)?;
        self.load(|| self.press(ENTER))
    }

    /// Of each element that `selector` matches, a line each.
    pub fn text(&self, selector: &str) -> Result<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        let text = self.evaluate(&format!("{all}.map(it => it.textContent).join('\\n')"))?;
        Ok(text.as_str().context("no text")?.into())
    }

    /// Scripts' errors and breaches of the content security policy, since the last call.
    pub fn errors(&self) -> Result<Vec<Value>> {
        let mut log: Vec<Value> =
            serde_json::from_value(self.call("se/log", json!({ "type": "browser" }))?)?;
        log.retain(|entry| entry["level"] == "SEVERE" && entry["source"] != "network");
        Ok(log)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = client().delete(&self.url).call();
    }
}
