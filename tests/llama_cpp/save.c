/* save SOURCE TARGET: a model as llama.cpp itself writes it, which llama-finetune does after training. */
#include "llama.h"

int main(int count, char **paths) {
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(paths[1], llama_model_default_params());
    if (!model) return 1;
    llama_model_save_to_file(model, paths[2]);
    return 0;
}
