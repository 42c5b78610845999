//! The page in a browser, with nothing but the keyboard.

use anyhow::Result;
use runlag_text::escape;

use super::browser::{Browser, DOWN, ENTER, ESCAPE, HOME};
use super::{HOSTILE_COMM, Past, TOKEN, encoded};
use crate::scene::{alone, stdout};

fn assert_shows(browser: &Browser, selector: &str, expected: &str) -> Result<()> {
    let text = browser.text(selector)?;
    assert!(text.contains(expected), "no {expected} in {selector}: {}", browser.text("body")?);
    let injected = browser.evaluate("document.querySelectorAll('main :is(script, img)').length")?;
    assert_eq!((injected, browser.errors()?), (0.into(), vec![]));
    assert!(!browser.evaluate("location.href")?.to_string().contains(TOKEN));
    Ok(())
}

#[test]
#[ignore = "needs root and Chromium: cargo xtask test"]
fn host_only_the_page_leads_from_the_host_to_a_function_and_names_stay_text() -> Result<()> {
    let _alone = alone();
    let (Past { agent, victim, neighbour, .. }, browser) = (Past::stage()?, Browser::start()?);
    let (base, comm) = (agent.api_url()?, escape(HOSTILE_COMM));
    let shows = |selector, expected: &str| assert_shows(&browser, selector, expected);

    browser.open(&format!("{base}?pod=&cgroup={}&since=10m", encoded(&victim)))?;
    shows("h1", "needs its token")?;
    browser.load(|| browser.press(&format!("wrong{ENTER}")))?;
    shows("[role=alert]", "refused that token")?;
    browser.load(|| browser.press(&format!("{TOKEN}{ENTER}")))?;
    shows("h1", &victim)?;
    shows("#verdict", &format!("for {neighbour} ({comm})"))?;
    shows("#time", "other_cgroup")?;
    shows("#time", "Nothing is known of the hatched time")?;
    shows("#blockers tbody tr:first-child", &format!("{comm} in {neighbour}"))?;
    shows("#flame button", "hog_the_cpu")?;

    // A zoomed flame graph has a URL too.
    browser.tab_to("#blockers a[href^='#']")?;
    browser.press(ENTER)?;
    let zoomed = browser.evaluate("location.href")?;
    browser.open(&base)?;
    browser.open(zoomed.as_str().unwrap())?;
    assert_eq!(browser.text("#flame button:focus")?, comm);
    browser.press(&format!("{ESCAPE}{DOWN}{DOWN}"))?;
    assert_eq!(browser.text("#flame button:focus")?, neighbour);

    browser.follow("#incidents td a")?;
    shows("#verdict", &format!("in {victim} "))?;
    browser.follow("main a[href^='?cgroup']")?;
    browser.follow("#incidents a[href*=worst]")?;
    shows("#blockers", &format!("{comm}["))?;
    browser.follow("main a[href^='?cgroup']")?;
    browser.tab_to("#time a")?;
    browser.load(|| browser.press(&format!("{HOME}{ENTER}")))?;
    shows("h1", &victim)?;
    shows("nav", "Later")?;

    browser.open(&format!("{base}?cgroup={}", encoded(&victim)))?;
    browser.follow("#blockers a[href*=blocker]")?;
    shows("h1", &format!("Delayed by {neighbour}"))?;
    shows("#victims", &victim)?;
    browser.follow("#home")?;
    shows("h1", "Who waits on this host")?;
    shows("#victims", "Largest part")?;

    // What is not known is not shown as no delay.
    for (query, expected) in [
        ("since=3d&until=2d", "The history covers nothing"),
        ("unit=%3Cscript%3Ealert(1)%3C/script%3E", "Nothing matched --unit <script>alert(1)"),
        ("since=soon", "expected a time ago"),
        ("incident=99999", "There is no incident 99999"),
    ] {
        browser.open(&format!("{base}?{query}"))?;
        shows("[role=alert]", expected)?;
        assert_eq!(browser.text("#verdict")?, "");
    }
    let breach = "fetch('data:,a').then(() => 'fetched', () => 'blocked')";
    assert_eq!(browser.evaluate(breach)?, "blocked");
    assert_ne!(browser.errors()?.len(), 0);
    browser.follow("#forget")?;
    shows("h1", "needs its token")?;

    let file = agent.folder.path().join("graph.html");
    stdout(agent.command("blame").args(["--cgroup", &victim, "--html"]).arg(&file))?;
    browser.go(&format!("file://{}", file.display()))?;
    shows("#graph button", &comm)
}
