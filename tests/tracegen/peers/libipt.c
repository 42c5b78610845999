// Decodes generated Intel PT with libipt.
//
//   libipt list      "SOURCE ADDRESS" for each instruction
//   libipt count     the number of instructions, by the block decoder and its cache
//   libipt packets   the number of packets
//
// Any decoding error is fatal, as is a number other than one given as a further argument.
#include <intel-pt.h>

#include "manifest.h"

static const char *mode;
static struct pt_config config;
static struct pt_image *image;
static struct pt_image_section_cache *sections;
static uint64_t total;

static void on_setup(const char *line) {
	unsigned mtc_period, nominal_ratio;
	check(sscanf(line, "clocks %x %x %x", &mtc_period, &config.cpuid_0x15_ebx, &nominal_ratio) == 3, line);
	config.cpuid_0x15_eax = 1;
	config.mtc_freq = mtc_period;
	config.nom_freq = nominal_ratio;
}

static void on_image(uint64_t address, uint64_t len, uint64_t offset, const char *path) {
	int section = pt_iscache_add_file(sections, path, offset, len, address);
	check(section >= 0 && pt_image_add_cached(image, sections, section, NULL) >= 0, path);
}

static void check_end(int status, const char *source, uint64_t offset) {
	if (status != -pte_eos) {
		fprintf(stderr, "%s at %lx: %s\n", source, offset, pt_errstr(pt_errcode(status)));
		exit(1);
	}
}

static void list(const char *source) {
	struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(&config);
	struct pt_event event;
	uint64_t offset = 0;
	check(decoder && pt_insn_set_image(decoder, image) == 0, "the instruction decoder");
	for (int status = pt_insn_sync_forward(decoder);;) {
		struct pt_insn instruction = {0};
		while (status >= 0 && status & pts_event_pending)
			status = pt_insn_event(decoder, &event, sizeof event);
		if (status >= 0)
			status = pt_insn_next(decoder, &instruction, sizeof instruction);
		if (instruction.iclass != ptic_error)
			printf("%s %lx\n", source, instruction.ip);
		if (status < 0) {
			pt_insn_get_offset(decoder, &offset);
			check_end(status, source, offset);
			break;
		}
	}
	pt_insn_free_decoder(decoder);
}

static void count(const char *source) {
	struct pt_block_decoder *decoder = pt_blk_alloc_decoder(&config);
	struct pt_event event;
	struct pt_block block;
	uint64_t offset = 0;
	check(decoder && pt_blk_set_image(decoder, image) == 0, "the block decoder");
	int status = pt_blk_sync_forward(decoder);
	while (status >= 0) {
		if (status & pts_event_pending) {
			status = pt_blk_event(decoder, &event, sizeof event);
		} else {
			block.ninsn = 0;
			status = pt_blk_next(decoder, &block, sizeof block);
			total += block.ninsn;
		}
	}
	pt_blk_get_offset(decoder, &offset);
	check_end(status, source, offset);
	pt_blk_free_decoder(decoder);
}

static void packets(const char *source) {
	struct pt_packet_decoder *decoder = pt_pkt_alloc_decoder(&config);
	struct pt_packet packet;
	check(decoder != NULL, "the packet decoder");
	int status = pt_pkt_sync_forward(decoder);
	while (status >= 0 && (status = pt_pkt_next(decoder, &packet, sizeof packet)) >= 0)
		total++;
	check_end(status, source, 0);
	pt_pkt_free_decoder(decoder);
}

static void on_buffer(const char *source, uint8_t *trace, uint64_t len) {
	config.begin = trace;
	config.end = trace + len;
	(!strcmp(mode, "list") ? list : !strcmp(mode, "count") ? count : packets)(source);
}

int main(int argc, char **argv) {
	check(argc == 2 || argc == 3, "usage");
	mode = argv[1];
	pt_config_init(&config);
	config.errata.bdm70 = 1;
	image = pt_image_alloc(NULL);
	sections = pt_iscache_alloc(NULL);
	// Without a limit libipt drops a file's block cache whenever the flow leaves that file.
	pt_iscache_set_limit(sections, UINT64_MAX);
	read_manifest();
	if (strcmp(mode, "list"))
		printf("%lu\n", total);
	check(argc == 2 || strtoull(argv[2], NULL, 10) == total, "the expected count");
}
