// Decodes CoreSight trace with OpenCSD.
//
//   opencsd list    "SOURCE START END INSTRUCTIONS" for each range; any error is fatal
//   opencsd count   the number of instructions, from a callback that only counts
//
// A further argument is the number that it must find.
//
// The manifest's own lines, with registers in the order of perf's header:
//
//   unit SOURCE SINK raw|frames PROTOCOL REGISTER...
//
// A buffer named for a unit comes from that unit's sink, and any other from the first sink.
#include <opencsd/c_api/opencsd_c_api.h>

#include "manifest.h"

static dcd_tree_handle_t sinks[16];
static struct { char name[64]; unsigned sink; uint8_t trace_id; } units[16];
static int unit_count, is_listing;
static unsigned current_sink;
static const char *current_thread;
static uint64_t total;

static ocsd_datapath_resp_t count(const void *context, ocsd_trc_index_t index, uint8_t trace_id,
				  const ocsd_generic_trace_elem *element) {
	if (element->elem_type == OCSD_GEN_TRC_ELEM_INSTR_RANGE)
		total += element->num_instr_range;
	return OCSD_RESP_CONT;
}

static ocsd_datapath_resp_t list(const void *context, ocsd_trc_index_t index, uint8_t trace_id,
				 const ocsd_generic_trace_elem *element) {
	check(element->elem_type != OCSD_GEN_TRC_ELEM_ADDR_NACC, "reading code");
	if (element->elem_type != OCSD_GEN_TRC_ELEM_INSTR_RANGE)
		return OCSD_RESP_CONT;
	for (int i = 0; i < unit_count; i++)
		if (units[i].sink == current_sink && units[i].trace_id == trace_id)
			printf("%s %lx %lx %u\n", current_thread ?: units[i].name, element->st_addr,
			       element->en_addr, element->num_instr_range);
	return OCSD_RESP_CONT;
}

static void on_setup(const char *line) {
	char layout[16], protocol[16];
	uint32_t r[8] = {0};
	typeof(units[0]) *unit = &units[unit_count++];
	check(sscanf(line, "unit %63s %x %15s %15s %x %x %x %x %x %x %x %x", unit->name, &unit->sink,
		     layout, protocol, r, r + 1, r + 2, r + 3, r + 4, r + 5, r + 6, r + 7) >= 8, line);
	dcd_tree_handle_t *tree = &sinks[unit->sink];
	if (!*tree) {
		int is_raw = !strcmp(layout, "raw");
		*tree = ocsd_create_dcd_tree(is_raw ? OCSD_TRC_SRC_SINGLE : OCSD_TRC_SRC_FRAME_FORMATTED,
					     OCSD_DFRMTR_FRAME_MEM_ALIGN | OCSD_DFRMTR_RESET_ON_4X_FSYNC);
		check(*tree != NULL, "a tree");
	}
	ocsd_etmv3_cfg etm3 = {.reg_ctrl = r[0], .reg_trc_id = r[1], .reg_ccer = r[2], .reg_idr = r[3],
			       .arch_ver = ARCH_V7, .core_prof = profile_CortexA};
	ocsd_ptm_cfg ptm = {.reg_ctrl = r[0], .reg_trc_id = r[1], .reg_ccer = r[2], .reg_idr = r[3],
			    .arch_ver = ARCH_V7, .core_prof = profile_CortexA};
	ocsd_etmv4_cfg etm4 = {.reg_configr = r[0], .reg_traceidr = r[1], .reg_idr0 = r[2],
			       .reg_idr1 = r[3], .reg_idr2 = r[4], .reg_idr8 = r[5],
			       .arch_ver = ARCH_AA64, .core_prof = profile_CortexA};
	ocsd_ete_cfg ete = {.reg_configr = r[0], .reg_traceidr = r[1], .reg_idr0 = r[2],
			    .reg_idr1 = r[3], .reg_idr2 = r[4], .reg_idr8 = r[5], .reg_devarch = r[7],
			    .arch_ver = ARCH_AA64, .core_prof = profile_CortexA};
	const void *config = !strcmp(protocol, "ETMV3") ? (void *)&etm3
			     : !strcmp(protocol, "PTM") ? (void *)&ptm
			     : !strcmp(protocol, "ETE") ? (void *)&ete : (void *)&etm4;
	check(!ocsd_dt_create_decoder(*tree, protocol, OCSD_CREATE_FLG_FULL_DECODER, config,
				      &unit->trace_id), protocol);
	ocsd_dt_set_gen_elem_outfn(*tree, is_listing ? list : count, NULL);
}

// Images are in memory, which is OpenCSD's fastest way to read code.
static void on_image(uint64_t address, uint64_t len, uint64_t offset, const char *path) {
	uint8_t *bytes = map_file(path) + offset;
	for (int i = 0; i < 16; i++)
		if (sinks[i])
			check(!ocsd_dt_add_buffer_mem_acc(sinks[i], address, OCSD_MEM_SPACE_ANY, bytes, len), path);
}

static void on_buffer(const char *source, uint8_t *trace, uint64_t len) {
	current_sink = 0;
	current_thread = strncmp(source, "tid", 3) ? NULL : source;
	for (int i = 0; i < unit_count; i++)
		if (!strcmp(units[i].name, source))
			current_sink = units[i].sink;
	dcd_tree_handle_t tree = sinks[current_sink];
	for (uint32_t done = 0, used; done < len; done += used) {
		int response = ocsd_dt_process_data(tree, OCSD_OP_DATA, done, len - done, trace + done, &used);
		check(OCSD_DATA_RESP_IS_CONT(response), source);
	}
	ocsd_dt_process_data(tree, OCSD_OP_EOT, 0, 0, NULL, NULL);
	ocsd_dt_process_data(tree, OCSD_OP_RESET, 0, 0, NULL, NULL);
}

int main(int argc, char **argv) {
	check(argc == 2 || argc == 3, "usage");
	is_listing = !strcmp(argv[1], "list");
	ocsd_def_errlog_init(OCSD_ERR_SEV_ERROR, 1);
	ocsd_def_errlog_config_output(C_API_MSGLOGOUT_FLG_STDERR, NULL);
	read_manifest();
	if (!is_listing)
		printf("%lu\n", total);
	check(argc == 2 || strtoull(argv[2], NULL, 10) == total, "the expected count");
}
