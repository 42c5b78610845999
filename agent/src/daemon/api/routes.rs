//! Which path is which endpoint, and the parameters that each takes.

use runlag_api::query::Wanted;

use super::reply::{Outcome, Refusal};
use crate::formats::parameters::{self, Parameters};

#[derive(Clone, Copy)]
pub enum Route {
    Incidents,
    Explain(Wanted),
    Blame,
    Profile,
    PageIncidents,
    PageExplain(Wanted),
    PageBlame,
}

pub fn parse(path: &str, query: &str) -> Outcome<(Route, Parameters)> {
    let id = |text: &str| {
        let not_an_id = |_| Refusal::not_found("an incident's id is a whole number".into());
        text.parse().map(Wanted::Incident).map_err(not_an_id)
    };
    let (route, names) = match Vec::from_iter(path.split('/'))[..] {
        ["", "api", "v1", "incidents"] => (Route::Incidents, parameters::OF_INCIDENTS),
        ["", "api", "v1", "incidents", it] => (Route::Explain(id(it)?), &[][..]),
        ["", "api", "v1", "explain"] => (Route::Explain(Wanted::Worst), parameters::OF_EXPLAIN),
        ["", "api", "v1", "blame"] => (Route::Blame, parameters::OF_BLAME),
        ["", "debug", "pprof", "delay"] => (Route::Profile, parameters::OF_A_PROFILE),
        ["", "page", "incidents"] => (Route::PageIncidents, parameters::OF_INCIDENTS),
        ["", "page", "incidents", it] => (Route::PageExplain(id(it)?), &[][..]),
        ["", "page", "explain"] => (Route::PageExplain(Wanted::Worst), parameters::OF_EXPLAIN),
        ["", "page", "blame"] => (Route::PageBlame, parameters::OF_BLAME),
        _ => {
            return Err(Refusal::not_found(
                "try /, /api/v1/blame, /api/v1/incidents, /api/v1/incidents/ID, /api/v1/explain or \
                 /debug/pprof/delay"
                    .into(),
            ));
        }
    };
    Ok((route, Parameters::parse(query, names).map_err(Refusal::bad_request)?))
}
