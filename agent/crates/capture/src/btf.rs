//! Asks the running kernel's BTF where its fields are. Versions are never compared, because
//! distributions backport these changes.

use btf_rs::{Btf, BtfType, Struct, Type};

use crate::Error;
use crate::host::BTF_PATH;

pub struct KernelTypes(Btf);

impl KernelTypes {
    pub fn read() -> Result<Self, Error> {
        Btf::from_file(BTF_PATH).map(Self).map_err(|error| Error::NoBtf(error.to_string()))
    }

    pub fn size(&self, structure: &str) -> Result<u32, Error> {
        Ok(self.structure(structure)?.size() as u32)
    }

    /// Whether `sched_switch` passes `prev_state` after its two tasks.
    pub fn switch_has_prev_state(&self) -> Result<bool, Error> {
        let prototype = self.named("btf_trace_sched_switch").find_map(|named| {
            self.0.chained_type_iter(named.as_btf_type()?).find_map(|link| match link {
                Type::FuncProto(prototype) => Some(prototype),
                _ => None,
            })
        });
        let prototype = prototype.ok_or(Error::KernelLacks("sched_switch tracepoint".into()))?;
        // The first parameter is the tracepoint's own.
        Ok(prototype.parameters.len() > 4)
    }

    fn named(&self, name: &str) -> impl Iterator<Item = Type> {
        self.0.resolve_types_by_name(name).unwrap_or_default().into_iter()
    }

    fn structure(&self, name: &str) -> Result<Struct, Error> {
        let found = self.named(name).find_map(|named| match named {
            Type::Struct(structure) => Some(structure),
            _ => None,
        });
        found.ok_or_else(|| Error::KernelLacks(format!("struct {name}")))
    }

    /// The offset of the first of the space-separated `paths` that exists.
    pub fn offset(&self, structure: &str, paths: &str) -> Result<u32, Error> {
        let outer = self.structure(structure)?;
        let found = paths.split(' ').find_map(|path| self.member_offset(&outer, path));
        found.ok_or_else(|| Error::KernelLacks(format!("field `{paths}` in struct {structure}")))
    }

    fn member_offset(&self, outer: &Struct, path: &str) -> Option<u32> {
        let (first, rest) = path.split_once('.').unwrap_or((path, ""));
        outer.members.iter().find_map(|member| {
            let name = self.0.resolve_name(member).unwrap_or_default();
            let within = match name.as_str() {
                "" => self.member_offset(&self.aggregate(member)?, path)?,
                name if name != first => return None,
                _ if rest.is_empty() => 0,
                _ => self.member_offset(&self.aggregate(member)?, rest)?,
            };
            Some(member.bit_offset() / 8 + within)
        })
    }

    fn aggregate(&self, member: &dyn BtfType) -> Option<Struct> {
        self.0.chained_type_iter(member).find_map(|link| match link {
            Type::Struct(inner) | Type::Union(inner) => Some(inner),
            _ => None,
        })
    }

    pub fn cpu_controller(&self) -> Result<u32, Error> {
        let id = self.named("cgroup_subsys_id").find_map(|named| {
            let Type::Enum(ids) = named else { return None };
            let is_cpu =
                |id: &dyn BtfType| self.0.resolve_name(id).is_ok_and(|name| name == "cpu_cgrp_id");
            ids.members.iter().find(|id| is_cpu(*id)).map(|id| id.val())
        });
        id.ok_or(Error::KernelLacks("cpu controller in enum cgroup_subsys_id".into()))
    }
}
